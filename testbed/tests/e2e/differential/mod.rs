//! Generated ordinary requests and healthy replies go through plain Envoy and through each set-up,
//! with the defaults. The backend and the client must see the same, but for what the docs list.

mod backend;
mod case;
mod client;
mod encoding;
mod generate;
mod listed;
mod pace;
mod proxies;
mod record;
mod report;
mod tunnel;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hyper::{Method, Version};

use self::backend::Backend;
use self::case::{Case, Kind, Message};
use self::listed::{Exchange, LISTED};
use self::proxies::{Proxies, address};
use self::record::{Part, Record, Side};
use self::report::Finding;
use crate::support::{join_all, seats};

const AT_ONCE: usize = 16;

#[tokio::test]
async fn only_what_the_docs_list_differs_from_plain_envoy() {
    let seen = compare(0..300).await;
    let unseen: Vec<_> = LISTED.iter().map(|it| it.name).filter(|it| !seen.contains(it)).collect();
    assert!(unseen.is_empty(), "listed as differences, but never seen: {unseen:?}");
}

#[tokio::test]
#[ignore = "`make soak` and `make differential` run it"]
async fn only_what_the_docs_list_differs_for_other_seeds() {
    let setting = |name| Some(std::env::var(name).ok().filter(|it| !it.is_empty())?.parse());
    let first = setting("SEED").unwrap_or(Ok(fastrand::u64(..1 << 40))).expect("SEED");
    let seeds = first..first + setting("CASES").unwrap_or(Ok(5000)).expect("CASES");
    println!("comparing the seeds {seeds:?}");
    compare(seeds).await;
}

#[test]
fn the_docs_list_each_allowed_difference_and_no_other() {
    let page = include_str!("../../../../docs/limits.md");
    let (_, section) = page.split_once("## What differs from plain Envoy").unwrap();
    let lines = section.lines().take_while(|line| !line.starts_with("## "));
    let rows = lines.filter_map(|line| Some(line.strip_prefix("| **")?.split_once("**")?.0));
    assert_eq!(rows.collect::<Vec<_>>(), LISTED.iter().map(|it| it.name).collect::<Vec<_>>());
}

/// Fails if a case has a difference that is not listed. Gives the names of the listed ones it saw.
async fn compare(seeds: Range<u64>) -> BTreeSet<&'static str> {
    let _seat = seats::all().await;
    let backend = Backend::start().await;
    let (http1, http2) = tokio::join!(
        Proxies::start(backend.address, Version::HTTP_11),
        Proxies::start(backend.address, Version::HTTP_2),
    );
    for proxies in [&http1, &http2] {
        warm_up(proxies, &backend).await;
    }
    let one = async |seed| {
        let case = Arc::new(generate::case(seed, backend.address));
        let proxies = if case.backend_version == Version::HTTP_2 { &http2 } else { &http1 };
        compare_case(&case, proxies, &backend).await
    };
    let findings: Vec<_> = stream::iter(seeds).map(one).buffer_unordered(AT_ONCE).collect().await;
    http1.assert_survived();
    http2.assert_survived();
    // Their logs would bury the report.
    drop((http1, http2));

    assert!(findings.iter().all(Finding::passed), "{}", report::failures(&findings));
    findings.into_iter().flat_map(|it| it.listed).collect()
}

/// The filter learns from its first call whether Envoy can hold headers. With that behind it, a
/// seed gives the same result alone as among others.
async fn warm_up(proxies: &Proxies, backend: &Backend) {
    let mut case = Case::new(0, Kind::WholeCall);
    (case.method, case.target) = (Method::POST, "/v1/chat/completions".into());
    case.request = Message::of("application/json", "{}").with("host", "llm.example.com");
    case.answer(200, Message::of("application/json", "{}"));
    let case = Arc::new(case);
    for (_, envoy) in &proxies.guarded {
        assert_served(&case, &*client::play(&case, address(envoy), backend).await);
    }
}

async fn compare_case(case: &Arc<Case>, proxies: &Proxies, backend: &Backend) -> Finding {
    let play = |envoy| client::play(case, address(envoy), backend);
    let guarded = join_all(proxies.guarded.iter().map(|(_, envoy)| play(envoy)));
    let (plain, guarded) = tokio::join!(play(&proxies.plain), guarded);
    assert_served(case, &plain);

    let mut finding = Finding::new(case);
    for (&(setup, _), ours) in proxies.guarded.iter().zip(&guarded) {
        let exchange = Exchange { case, setup, ours };
        let mut unlisted = Vec::new();
        for difference in Record::differences(&plain, ours) {
            match listed::find(&exchange, &difference) {
                Some(name) => _ = finding.listed.insert(name),
                None => unlisted.push(difference),
            }
        }
        finding.add_unlisted(case, setup, unlisted);
    }
    finding
}

/// Two failures would also be the same, so the reference must have carried both bodies.
fn assert_served(case: &Case, record: &Record) {
    for side in [Side::Request, Side::Reply] {
        let mishaps = record.get(side, Part::Mishap);
        assert!(mishaps.is_empty(), "the reference failed with {mishaps:?} on {case}");
    }
    let status = record.get(Side::Reply, Part::Line).pop().unwrap();
    assert_eq!(status, case.status.to_string(), "the reference refused {case}");
    let reply = case.reply_to(&case.request.headers).bytes();
    let is_intact = record.get(Side::Request, Part::Body) == [case.request.bytes()]
        && record.get(Side::Reply, Part::Body) == [reply];
    assert!(is_intact, "the reference changed a body of {case}");
}
