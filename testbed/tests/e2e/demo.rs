//! `tokenclock demo`, as a user runs it.

use tokio::process::Command;

use crate::support::*;

#[tokio::test]
async fn the_demo_tells_its_story_and_finds_every_outcome_right() {
    let _seat = seats::one().await;

    let output = Command::new(env!("CARGO_BIN_EXE_tokenclock")).arg("demo").output().await.unwrap();

    let story = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{story}{}", String::from_utf8_lossy(&output.stderr));
    for expected in [
        "8/8",
        "b: continued it",
        "stall_timeout",
        "first_token_timeout",
        "b: hedge at",
        "a is loaded",
        "queue_full",
    ] {
        assert!(story.contains(expected), "no `{expected}` in:\n{story}");
    }
    assert_eq!(story.lines().find(|line| line.chars().count() > 80), None);
}
