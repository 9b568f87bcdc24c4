"""Validates the Istio resources of manifests against models generated from Istio 1.31's CRDs."""

import importlib
import sys
from pathlib import Path

import yaml


def main() -> None:
    for file in map(Path, sys.argv[1:]):
        resources = yaml.safe_load_all(file.read_text(encoding="utf-8"))
        istio = [resource for resource in resources if ".istio.io/" in resource["apiVersion"]]
        for resource in istio:
            group, version = resource["apiVersion"].split(".istio.io/")
            models = importlib.import_module(f"cloudcoil.models.istio.{group}.{version}")
            getattr(models, resource["kind"]).model_validate(resource, extra="forbid")
        print(f"{file}: {len(istio)} Istio resources are valid")


if __name__ == "__main__":
    main()
