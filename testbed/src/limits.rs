//! How much the command reads. `docs/limits.md` states each figure.

use std::fmt::Display;

use anyhow::{Result, ensure};
use indicatif::HumanCount;

pub const MIB: usize = 1 << 20;

/// The limits on one input that is read whole.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// What a refusal calls such an input.
    pub of: &'static str,
    /// As UTF-8, once unpacked.
    pub bytes: usize,
    /// Keys and values of JSON or YAML. Once parsed, each takes a hundred bytes or more however
    /// short its text is, so `bytes` alone would not bound memory.
    pub items: usize,
}

pub const CONFIGURATION: Limit = Limit { of: "a configuration", bytes: 16 * MIB, items: 1_000_000 };
/// A sidecar's config dump has every service of its mesh.
pub const ENVOY_FILE: Limit = Limit { of: "an Envoy file", bytes: 256 * MIB, items: 8_000_000 };
/// What all the aliases of one file stand for.
pub const ALIASES: Limit = Limit { of: "YAML aliases", bytes: 16 * MIB, items: 500_000 };
pub const PROMPTS: Limit = Limit { of: "a file of prompts", bytes: 256 * MIB, items: 4_000_000 };
pub const TRACE: Limit = Limit::of_bytes("a trace", 64 * MIB);
/// One piece of a log's line, where it has to be parsed whole to find its timelines.
pub const LOG_LINE: Limit = Limit { of: "a line of JSON", bytes: 32 * MIB, items: 4_000_000 };
pub const STATUS: Limit = Limit { of: "a status", bytes: 16 * MIB, items: 1_000_000 };
pub const MODEL_LIST: Limit = Limit { of: "a list of models", bytes: 16 * MIB, items: 1_000_000 };
pub const PROBED_REPLY: Limit = Limit::of_bytes("a probed reply", 256 * MIB);
pub const ADMIN_REPLY: Limit = Limit::of_bytes("a reply of Envoy's admin port", 256 * MIB);
pub const INDEX_PAGE: Limit = Limit::of_bytes("a page of a package index", 16 * MIB);
pub const DOWNLOAD: Limit = Limit::of_bytes("a download of Envoy", 256 * MIB);
pub const MODULE: Limit = Limit::of_bytes("a module", 64 * MIB);

/// Levels of JSON or YAML. A config dump has about thirty.
pub const DEEPEST: usize = 100;

impl Limit {
    const fn of_bytes(of: &'static str, bytes: usize) -> Self {
        Self { of, bytes, items: usize::MAX }
    }

    pub fn check_bytes(&self, bytes: usize) -> Result<()> {
        ensure!(bytes <= self.bytes, self.passed(format_args!("{} MiB", self.bytes / MIB)));
        Ok(())
    }

    pub fn check_items(&self, items: usize) -> Result<()> {
        let most = HumanCount(self.items as u64);
        ensure!(items <= self.items, self.passed(format_args!("{most} keys and values")));
        Ok(())
    }

    fn passed(&self, most: impl Display) -> String {
        format!("over {most}, the limit for {}", self.of)
    }
}

pub fn check_depth(depth: usize) -> Result<()> {
    ensure!(depth <= DEEPEST, "nested over {DEEPEST} levels deep, which is the limit");
    Ok(())
}
