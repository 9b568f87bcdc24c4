//! Faults and competitors, and the short forms in which people type them.

use std::str::FromStr;

use anyhow::{Context, anyhow, bail, ensure};

use super::engine::Competitors;

/// What goes wrong. All but `Freeze` strike requests as they arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// The GPU stops, for open streams too, and goes on when the fault is lifted.
    Freeze,
    /// No answer, not even headers.
    Silent,
    /// A 200 and the opening chunk, then comments for ever.
    KeepAlive,
    /// An HTTP error.
    Status(u16),
    /// A 200 whose first event is an overload error.
    ErrorEvent,
    /// Silence after this many tokens.
    Stall(u32),
    /// A reset after this many tokens.
    Reset(u32),
    /// A clean end with no finish reason after this many tokens.
    Truncate(u32),
}

/// A fault and the share of requests that it strikes, typed as `stall:3` or `status:503@20%`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    pub fault: Fault,
    pub share: f64,
}

impl Fault {
    pub const fn for_share(self, share: f64) -> Faults {
        Faults { fault: self, share }
    }
}

impl From<Fault> for Faults {
    fn from(fault: Fault) -> Self {
        fault.for_share(1.0)
    }
}

impl FromStr for Faults {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        let (fault, share) = text.split_once('@').unwrap_or((text, "100%"));
        let percent = share.strip_suffix('%').and_then(|percent| percent.parse::<f64>().ok());
        let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
        let percent =
            percent.with_context(|| format!("`{share}` is not a share from 0% to 100%"))?;
        let fault = match fault.split(':').collect::<Vec<_>>()[..] {
            ["none"] => Fault::None,
            ["freeze"] if percent < 100.0 => {
                bail!("`freeze` stops the whole GPU, so it takes no share")
            }
            ["freeze"] => Fault::Freeze,
            ["silent"] => Fault::Silent,
            ["keep-alive"] => Fault::KeepAlive,
            ["error-event"] => Fault::ErrorEvent,
            ["status", status] => match number(status)? {
                status @ 400..600 => Fault::Status(status),
                _ => bail!("the status must be from 400 to 599"),
            },
            ["stall", tokens] => Fault::Stall(number(tokens)?),
            ["reset", tokens] => Fault::Reset(number(tokens)?),
            ["truncate", tokens] => Fault::Truncate(number(tokens)?),
            _ => bail!(
                "unknown fault `{fault}`; expected none, freeze, silent, keep-alive, error-event, \
                 status:CODE, stall:TOKENS, reset:TOKENS or truncate:TOKENS"
            ),
        };
        Ok(fault.for_share(percent / 100.0))
    }
}

impl FromStr for Competitors {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let competitors = match text.trim().split(':').collect::<Vec<_>>()[..] {
            ["none"] => Self::NONE,
            ["prefill", count] => Self::prefill(number(count)?),
            ["decode", count] => Self::decode(number(count)?),
            [count, input, output] => Self {
                count: number(count)?,
                input_tokens: number(input)?,
                output_tokens: number(output)?,
            },
            _ => bail!(
                "unknown competitors `{}`; expected none, prefill:COUNT, decode:COUNT or \
                 COUNT:INPUT_TOKENS:OUTPUT_TOKENS",
                text.trim()
            ),
        };
        ensure!(competitors.count <= 10_000, "there can be at most 10000 competitors");
        Ok(competitors)
    }
}

fn number<T: FromStr>(text: &str) -> anyhow::Result<T> {
    text.parse().map_err(|_| anyhow!("`{text}` is not a whole number in range"))
}
