//! The internal listener of the two-hop set-ups. All guarded routes lead to the same one.

use anyhow::Result;
use serde_json::{Value, json};

use super::backend_routes::REMOVED;
use super::survey::Manager;
use super::{Plan, marks, tree};
use crate::deploy::envoy::document::extend;
use crate::deploy::envoy::routes::set_header;

/// Says by which guarded route a call came, where that matters behind the filter.
const ROUTE_HEADER: &str = "x-tokenclock-route";
/// Where a generated listener has its connection manager.
pub const MANAGER: &str = "/filter_chains/0/filters/0/typed_config";
/// A limit on request headers, Envoy's default for it, and the most that Envoy allows.
const HEADER_LIMITS: [(&str, u64, u64); 2] = [
    ("max_request_headers_kb", 60, 8192),
    ("common_http_protocol_options.max_headers_count", 100, u32::MAX as u64),
];

/// The routes to the backends. Guarded routes that speak to them alike share one set.
pub struct Tables(Vec<Vec<Value>>);

impl Tables {
    pub fn new(of_each_guarded_route: &[Vec<Value>]) -> Self {
        let mut distinct = Vec::new();
        for table in of_each_guarded_route {
            if !distinct.contains(table) {
                distinct.push(table.clone());
            }
        }
        Self(distinct)
    }

    /// Has a front route ask for `table`. It overwrites whatever a client has sent.
    pub fn select(&self, table: &[Value], front: &mut Value) -> Result<()> {
        if let Some(number) = self.0.iter().position(|it| it == table).filter(|_| self.0.len() > 1)
        {
            let header = set_header(ROUTE_HEADER, &(number + 1).to_string());
            tree::list(front, "request_headers_to_add")?.push(header);
        }
        Ok(())
    }

    fn fill(self, host: &mut Value) -> Result<()> {
        let has_several = self.0.len() > 1;
        let mut routes = Vec::new();
        for (table, number) in self.0.into_iter().zip(1..) {
            let exact = json!({ "exact": u32::to_string(&number) });
            for mut route in table {
                if has_several {
                    let condition = json!({ "name": ROUTE_HEADER, "string_match": exact });
                    tree::list(&mut route, "match.headers")?.push(condition);
                }
                routes.push(route);
            }
        }
        host["routes"] = routes.into();
        if has_several {
            tree::list(host, REMOVED)?.push(ROUTE_HEADER.into());
        }
        Ok(())
    }
}

/// The `generated` listener, made to pass on unchanged whatever the `fronts` have let through.
pub fn listener(
    plan: &Plan,
    mut generated: Value,
    tables: Tables,
    fronts: &[&Manager],
) -> Result<Value> {
    let manager = generated.pointer_mut(MANAGER).expect("a generated listener has a manager");
    tables.fill(&mut manager["route_config"]["virtual_hosts"][0])?;
    if plan.survey.discovers_clusters() {
        manager["route_config"]["validate_clusters"] = json!(false);
    }
    let transparent = json!({
        "server_header_transformation": "PASS_THROUGH",
        "# front": "The listener in front has seen to these headers.",
        "generate_request_id": false,
        "forward_client_cert_details": "ALWAYS_FORWARD_ONLY",
    });
    extend(manager, transparent);
    for (path, usual, most) in HEADER_LIMITS {
        let theirs = fronts.iter().filter_map(|it| it.part.node.at(path).number()).max();
        let limit = tree::entry(manager, path)?;
        let above_usual = theirs.unwrap_or(0).saturating_sub(usual);
        *limit = json!(limit.as_u64().unwrap_or(usual).saturating_add(above_usual).min(most));
    }
    let mut routers = fronts.iter().filter_map(|front| front.filter(".router.v3.Router"));
    if routers.any(|router| router.at("suppress_envoy_headers").is_true())
        && let Some(router) = tree::list(manager, "http_filters")?.last_mut()
    {
        router["typed_config"]["suppress_envoy_headers"] = json!(true);
    }
    manager["access_log"] = super::logs::access_logs(manager).into();
    super::spans::on_inner(plan, fronts, manager)?;
    marks::set_added(&mut generated)?;
    Ok(generated)
}
