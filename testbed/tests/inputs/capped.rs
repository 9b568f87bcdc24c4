//! Runs the command under a cap on memory and CPU time. Unlike the time on the clock, neither
//! depends much on what else the machine is doing.

use std::process::Stdio;

use tokio::process::Command;

use crate::support::{Folder, Output};

#[derive(Clone, Copy)]
pub struct Cap {
    pub mib: u32,
    pub cpu_seconds: u32,
}

/// The caps are for an unoptimised build.
pub const SMALL: Cap = Cap { mib: 128, cpu_seconds: 20 };
/// For input that is held until it passes 256 MiB, in a buffer that doubles.
pub const LARGE: Cap = Cap { mib: 640, cpu_seconds: 60 };

impl Cap {
    /// Runs a line of shell, in which `tokenclock` is the command.
    pub async fn run(self, folder: &Folder, line: &str) -> Output {
        let script = format!(
            "ulimit -d {} && ulimit -t {} || exit 99\n\
             tokenclock() {{ \"$0\" \"$@\"; }}\n\
             {line}\n\
             code=$?; times >times; exit $code",
            self.mib * 1024,
            self.cpu_seconds
        );
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_tokenclock")]).current_dir(folder.path());
        // Each thread's stack counts as memory, and there would be one for each core.
        command.env("TOKIO_WORKER_THREADS", "2").env("NO_PROXY", "*").env_remove("OPENAI_API_KEY");
        Output::of(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped())).await
    }
}

/// What the last run in this folder took. The shell's last line is like `0m1.5s 0m0.1s`.
pub fn cpu_seconds(folder: &Folder) -> f64 {
    let seconds = |time: &str| {
        let (minutes, seconds) = time.trim_end_matches('s').split_once('m').unwrap();
        60.0 * minutes.parse::<f64>().unwrap() + seconds.replace(',', ".").parse::<f64>().unwrap()
    };
    folder.read("times").lines().last().unwrap().split_whitespace().map(seconds).sum()
}
