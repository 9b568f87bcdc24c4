//! A real Prometheus scrapes real Envoy while its backends fail.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{ROOT, shipped, strings};
use crate::support::*;

const PATIENCE: Duration = secs(60);

struct Prometheus {
    url: String,
    client: reqwest::Client,
    _process: Child,
    _folder: TempDir,
}

impl Prometheus {
    async fn scraping(admin_url: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [format!("{ROOT}/envoy/monitoring/alerts.yaml")],
            "scrape_configs": [{
                "job_name": "envoy",
                "metrics_path": "/stats/prometheus",
                "static_configs": [{"targets": [admin_url.trim_start_matches("http://")]}],
            }],
        });
        std::fs::write(folder.path().join("prometheus.yml"), config.to_string())?;
        let log_path = folder.path().join("log");
        // An older Prometheus does not say which port it took for port 0.
        let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let process = Command::new("prometheus")
            .args([
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                &format!("--web.listen-address={address}"),
            ])
            .current_dir(&folder)
            .stdout(Stdio::null())
            .stderr(std::fs::File::create(&log_path)?)
            .kill_on_drop(true)
            .spawn()
            .context("cannot run prometheus")?;
        let deadline = Instant::now() + PATIENCE;
        loop {
            let log = std::fs::read_to_string(&log_path)?;
            if log.contains("Server is ready") {
                break;
            }
            ensure!(Instant::now() < deadline, "Prometheus did not start:\n{log}");
            sleep(ms(50)).await;
        }
        let client = tokenclock::http::loopback_builder().timeout(PATIENCE).build()?;
        Ok(Self { url: format!("http://{address}"), client, _process: process, _folder: folder })
    }

    /// The numbers that a query gives now, without NaN. A query that does not parse is an error.
    async fn values(&self, query: &str) -> Result<Vec<f64>> {
        let url =
            url::Url::parse_with_params(&format!("{}/api/v1/query", self.url), [("query", query)])?;
        let answer: Value = self.client.get(url).send().await?.json().await?;
        let series =
            answer["data"]["result"].as_array().with_context(|| format!("{query}: {answer}"))?;
        let values = series.iter().filter_map(|it| it["value"][1].as_str()?.parse().ok());
        Ok(values.filter(|value: &f64| value.is_finite()).collect())
    }
}

/// The dashboard's queries as Grafana sends them, and the series that the alerts are made of.
fn queries() -> Result<Vec<String>> {
    let (dashboard, rules) = (shipped("dashboard.json")?, shipped("alerts.yaml")?);
    let fill = |query: &str| {
        query.replace("$__rate_interval", "5m").replace("$rule", ".*").replace("$backend", ".*")
    };
    let panels = strings(&dashboard, "expr").into_iter().map(fill);
    let variables = strings(&dashboard, "query").into_iter().filter_map(|query| {
        let (metric, label) =
            query.strip_prefix("label_values(")?.trim_end_matches(')').split_once(", ")?;
        Some(format!(r#"{metric}{{{label}!=""}}"#))
    });
    let records = strings(&rules, "record").into_iter().map(String::from);
    let alerts = strings(&rules["groups"][1], "expr").into_iter();
    // What is measured stands before the first comparison, which may be inside a divisor.
    let measured = alerts.filter_map(|alert| {
        let start = alert.split(['>', '<']).next()?;
        let open = start.matches('(').count() - start.matches(')').count();
        Some(format!("{start}{}", ")".repeat(open)))
    });
    Ok(panels.chain(variables).chain(records).chain(measured).collect())
}

#[tokio::test]
#[ignore = "needs Prometheus: make test-dashboard"]
async fn every_query_returns_data_during_a_fault_run() -> Result<()> {
    let answer =
        || Script::new().role().tokens(12, ms(20)).finish_reason("stop").usage(900, 12, 600).done();
    let config = json!({"backends": {"a": {"max_concurrent": 2, "own_key": true}, "b": {"continuation": "continue_final_message"}}, "retry": {"max_attempts": 3}, "routing": {"probe_interval": "200ms"}});
    let replicas = crate::install::pools::replicas::<2>().await;
    replicas.iter().for_each(|replica| replica.play(answer()));
    let pool = tokenclock::envoy::Backend::pool("b", replicas.iter().map(Backend::url));
    let scenario = Scenario::new(answer())
        .setup(Setup::Relay)
        .config(config)
        .spec(|spec| spec.backends[1] = pool);
    let rig = scenario.fresh().start().await;
    let prometheus = Prometheus::scraping(rig.envoy.admin_url()).await?;

    let faults = async {
        loop {
            rig.calls(&Call::chat(), 8, 4).await;
            rig.a.play_once(Script::new().role().tokens(2, ms(20)).hang());
            rig.a.play_once(Script::error(500));
            rig.calls(&Call::chat(), 2, 1).await;
            for replica in replicas.iter().chain([&*rig.a]) {
                replica.play_once(Script::new().role().tool_call("f").hang());
            }
            rig.chat().await;
        }
    };
    let all_answered = async {
        let (mut empty, deadline) = (queries()?, Instant::now() + PATIENCE);
        assert!(empty.len() > 30, "{empty:#?}");
        while let Some(query) = empty.last() {
            if prometheus.values(query).await?.is_empty() {
                ensure!(Instant::now() < deadline, "no data for {query}");
                sleep(ms(250)).await;
            } else {
                empty.pop();
            }
        }
        Ok(())
    };
    tokio::select! {
        () = faults => {}
        answered = all_answered => answered?,
    }

    let healthy = r#"tokenclock_replicas{backend="b", state="healthy"}"#;
    assert_eq!(prometheus.values(healthy).await?.len(), 1);

    // The panels' units hold: milliseconds, and a share.
    let gap =
        "histogram_quantile(0.5, sum by (le) (gen_ai_server_time_per_output_token_ms_bucket))";
    let gap = prometheus.values(gap).await?[0];
    assert!((10.0..100.0).contains(&gap), "{gap}");
    let hits = r#"sum(tokenclock_completed_tokens_total{token_type="cached"}) / sum(tokenclock_completed_tokens_total{token_type="input"})"#;
    let hits = prometheus.values(hits).await?[0];
    assert!((0.5..0.8).contains(&hits), "{hits}");
    Ok(())
}
