//! `make soak`: a pool's addresses keep changing.

use std::collections::VecDeque;

use super::*;

const ADDRESSES: u16 = 1000;
const SLOTS: usize = 4;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a minute or two: run `make soak`"]
async fn a_thousand_addresses_come_and_go_in_level_memory_with_no_slot_lost() {
    let start = async |index: u16| {
        let [high, low] = index.to_be_bytes();
        fast_gpu(([127, 15, high, low], 0).into()).await.unwrap()
    };
    let mut gpus = VecDeque::from(join_all((0..4).map(start)).await);
    let file = HostsFile::new("a", gpus.iter().map(Gpu::address)).unwrap();
    let config = json!({"backends": {"a": {"max_concurrent_per_replica": SLOTS}}});
    let rig = pool_by_eds(&file).config(config).workers(2).fresh().alone().start().await;

    let (mut memory, mut used) = (Vec::new(), 0);
    for index in 4..ADDRESSES {
        gpus.push_back(start(index).await);
        let leaver = gpus.pop_front().unwrap();
        // Streams are open while the host leaves, and one of their clients hangs up.
        let long = || question().set("max_tokens", 8);
        let calls = [long(), long(), long(), long().leave_after_tokens(1)];
        let (replies, replaced) = tokio::join!(
            join_all(calls.iter().map(|call| rig.call(call))),
            rig.envoy.replace_hosts(&file, gpus.iter().map(Gpu::address)),
        );
        replaced.unwrap();
        assert_served_in_the_pool(&replies[..3]);
        assert_served_in_the_pool(&ask(&rig, 8).await);
        used += u16::from(leaver.stats().requests > 0);
        memory.push(rig.memory_mib());
    }

    assert!(used > ADDRESSES / 10 * 9, "only {used} addresses had a call");
    assert_level(&memory);
    rig.wait_until_idle().await;
    let known = replicas(&rig).await;
    assert!(known.len() <= 8 && known.iter().all(|replica| replica.in_flight == 0), "{known:?}");

    // The status path could be wrong in the same way as the slots, so use them all.
    let last = mocks("last", brief()).await;
    rig.envoy.replace_hosts(&file, last.iter().map(Backend::address)).await.unwrap();
    assert_served_in_the_pool(&ask(&rig, 200).await);
    rig.wait_until_idle().await;
    last.iter().for_each(|replica| replica.play(Script::healthy(1000, ms(50))));
    let _streams: Vec<_> = (0..4 * SLOTS).map(|_| rig.spawn(&question())).collect();
    join_all(last.iter().map(|replica| wait_for_in_flight(replica, SLOTS))).await;
    rig.stop();
}
