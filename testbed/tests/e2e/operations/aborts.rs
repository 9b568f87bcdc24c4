//! Calls share connections on the inner hop, where Envoy guards against floods of resets.

use anyhow::Result;
use futures_util::future::join_all;
use serde_json::json;
use tokenclock::client::{Call, Client};
use tokenclock::envoy::{Backend, Envoy, Setup, Spec};
use tokenclock::mock::ms;

use super::live::Source;
use crate::support::seats;

#[tokio::test]
async fn many_clients_that_give_up_do_not_cut_another_stream() -> Result<()> {
    let _seat = seats::all().await;
    let source = Source::start().await?;
    let envoy =
        Envoy::start(Spec::new(Setup::TwoHops, [Backend::new("a", source.url()?)], json!({})))
            .await?;
    let patient = source.stream(envoy.url()).await?;

    let (client, impatient) = (Client::loopback()?, Call::chat().leave_after(ms(200)));
    let mut batches = 0;
    while envoy.timelines().len() < 300 {
        join_all((0..50).map(|_| client.send(envoy.url(), &impatient))).await;
        batches += 1;
        assert!(batches < 50, "the calls do not reach the filter");
    }

    patient.finish().await
}
