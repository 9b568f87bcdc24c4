// Validates Kubernetes manifests against the schemas that their projects publish.

import { readFileSync } from "node:fs";
import { parseAllDocuments } from "yaml";

type Json = { [key: string]: unknown };
type Validator = ((data: unknown) => boolean) & {
  errors?: { instancePath: string; message?: string }[];
};

/** Each API group's package, which is generated from that project's CRDs or OpenAPI file. */
const PACKAGES: [RegExp, string][] = [
  [/\.istio\.io\//, "@kubernetes-models/istio"],
  [/^gateway\.envoyproxy\.io\//, "@kubernetes-models/envoy-gateway"],
  [/^gateway\.networking\.k8s\.io\//, "@kubernetes-models/gateway-api"],
  [/^(apps\/)?v1$/, "kubernetes-models"],
];
/** Too new for the package above; validate_istio.py has it. */
const ELSEWHERE = ["TrafficExtension"];

async function validatorOf(resource: Json): Promise<Validator> {
  const version = String(resource.apiVersion);
  const source = PACKAGES.find(([group]) => group.test(version))?.[1];
  if (!source) throw new Error(`no schema for ${version}`);
  // A model's class shows only whether data is valid. Its module names the validator behind it.
  const model = new URL(import.meta.resolve(`${source}/${version}/${resource.kind}`));
  const schema = readFileSync(model, "utf8").match(/from\s*"([./]+_schemas\/[^"]+)"/)?.[1];
  if (!schema) throw new Error(`${model} names no schema`);
  return (await import(new URL(schema, model).href)).validate;
}

/**
 * The validators ignore unknown fields, which a cluster would drop or refuse. So this notes which
 * keys a validator asks for: where it asks for some, the others are unknown to the schema.
 */
function watched(value: unknown, path: string, unknown: (() => string[])[]): unknown {
  if (Array.isArray(value)) return value.map((item, at) => watched(item, `${path}/${at}`, unknown));
  if (typeof value !== "object" || value === null) return value;
  const entries = Object.entries(value).map(([k, v]) => [k, watched(v, `${path}/${k}`, unknown)]);
  const asked = new Set<string | symbol>();
  const unasked = () => Object.keys(value).filter((key) => !asked.has(key));
  unknown.push(() => (asked.size ? unasked().map((key) => `${path}/${key} is unknown`) : []));
  return new Proxy(Object.fromEntries(entries), {
    get(target, key) {
      asked.add(key);
      return target[key];
    },
  });
}

async function problems(resource: Json): Promise<string[]> {
  const validate = await validatorOf(resource);
  const unknown: (() => string[])[] = [];
  const errors = validate(watched(resource, "", unknown)) ? [] : (validate.errors ?? []);
  const wrong = errors.map((error) => `${error.instancePath} ${error.message}`);
  return [...wrong, ...unknown.flatMap((keys) => keys())];
}

// A validator that passes these would pass anything.
for (const spec of [{ hosts: "a" }, { http: [{ retries: { atempts: 1 } }] }]) {
  const wrong = { apiVersion: "networking.istio.io/v1", kind: "VirtualService", spec };
  if ((await problems(wrong)).length === 0) throw new Error(`accepted ${JSON.stringify(spec)}`);
}

for (const file of process.argv.slice(2)) {
  // Kubernetes reads YAML 1.1.
  const documents = parseAllDocuments(readFileSync(file, "utf8"), { version: "1.1" });
  const resources = documents.map((document) => document.toJS() as Json);
  const known = resources.filter((resource) => !ELSEWHERE.includes(String(resource.kind)));
  const found = documents.flatMap((document) => document.errors.map(String));
  for (const resource of known) {
    found.push(...(await problems(resource)).map((problem) => `${resource.kind}: ${problem}`));
  }
  const checked = `${known.length} of ${resources.length} resources checked`;
  console.log(`${file}: ${checked}, ${found.length} problems`);
  for (const problem of found) console.error(`  ${problem}`);
  if (found.length > 0) process.exitCode = 1;
}
