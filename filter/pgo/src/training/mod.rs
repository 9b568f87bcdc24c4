//! Plays healthy calls through a module that has probes.
//!
//! Whatever is played here is laid out as common. So it has what most traffic does, in every set-up,
//! and no fault.

mod calls;
mod host;
mod proxy;
mod setups;
mod vm;

use std::time::Duration;

use anyhow::Result;
use wasmi::{Engine, Module};

use self::proxy::Proxy;

const GAP: Duration = Duration::from_millis(20);

/// Rounds whose flags are dropped. What a worker does only at its start is as rare as a fault.
const WARM_UP: usize = 4;
const COUNTED: usize = 2;

/// For each flag, gives the number of scenes that have set it. A scene is one call alone, or all
/// side by side.
pub fn play(module: &[u8]) -> Result<Vec<u32>> {
    let module = Module::new(&Engine::default(), module)?;
    let (calls, mut counts) = (calls::all(), Vec::new());
    let round = || calls.chunks(1).chain([&calls[..]]);
    for setup in setups::all() {
        let mut proxy = Proxy::start(&module, setup)?;
        for scene in (0..WARM_UP).flat_map(|_| round()) {
            proxy.play(scene, GAP)?;
        }
        for scene in (0..COUNTED).flat_map(|_| round()) {
            proxy.flags()?.fill(0);
            proxy.play(scene, GAP)?;
            let flags = proxy.flags()?;
            counts.resize(flags.len(), 0);
            counts.iter_mut().zip(flags).for_each(|(count, flag)| *count += u32::from(*flag));
        }
    }
    Ok(counts)
}
