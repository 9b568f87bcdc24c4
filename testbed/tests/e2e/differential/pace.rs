//! Sends a body in pieces, with pauses.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use hyper::body::Frame;
use tokio::time::sleep;

use super::case::{Length, Message};

pub type Body = UnsyncBoxBody<Bytes, Infallible>;

/// Long enough for a piece to be read by itself.
const GAP: Duration = Duration::from_millis(2);
const MOST_EVENTS: usize = 24;

#[derive(Clone, Debug, Default)]
pub struct Pace {
    pub cuts: Cuts,
    /// A longer pause, before the piece of this number. Past the last piece, it comes before the end.
    pub pause: Option<(usize, Duration)>,
}

#[derive(Clone, Debug, Default)]
pub enum Cuts {
    #[default]
    None,
    /// After each of the first few lines that end an event.
    Events,
    /// At these shares of the length, which rise.
    At(Vec<f32>),
}

/// Where a sender waits for its peer.
pub enum Wait {
    BeforeBody,
    BeforeLastByte,
}

impl Pace {
    /// Each piece with the pause before it. The last is empty, and stands for the end.
    pub fn pieces(&self, body: &Bytes) -> Vec<(Duration, Bytes)> {
        let mut ends: Vec<usize> = match &self.cuts {
            Cuts::None => Vec::new(),
            Cuts::Events => {
                let ends = memchr::memchr_iter(b'\n', body).map(|at| at + 1);
                let opens_event = |&at: &usize| !matches!(body.get(at), Some(b'\r' | b'\n'));
                ends.filter(opens_event).take(MOST_EVENTS).collect()
            }
            Cuts::At(shares) => shares.iter().map(|it| (it * body.len() as f32) as usize).collect(),
        };
        ends.insert(0, 0);
        ends.push(body.len());
        ends.dedup();
        let gap = |start| if start == 0 { Duration::ZERO } else { GAP };
        let mut pieces: Vec<_> =
            ends.windows(2).map(|at| (gap(at[0]), body.slice(at[0]..at[1]))).collect();
        pieces.push((Duration::ZERO, Bytes::new()));
        if let Some((before, pause)) = self.pause {
            let last = pieces.len() - 1;
            pieces[before.min(last)].0 = pause;
        }
        pieces
    }
}

/// The message's body and trailers, for hyper to send. It waits for `peer` at the place given.
pub fn body(message: &Message, wait: Option<Wait>, peer: impl Future + Send + 'static) -> Body {
    let Some(bytes) = &message.body else { return Empty::new().boxed_unsync() };
    let is_plain = matches!(message.pace, Pace { cuts: Cuts::None, pause: None });
    if is_plain && wait.is_none() && message.length == Length::Declared {
        // Over HTTP/2 the frame with the last bytes then also ends the stream.
        return Full::new(bytes.clone()).boxed_unsync();
    }
    let (before, after) = match wait {
        None => (message.pace.pieces(bytes), Vec::new()),
        Some(Wait::BeforeBody) => (Vec::new(), message.pace.pieces(bytes)),
        Some(Wait::BeforeLastByte) => {
            let last = bytes.len() - 1;
            (message.pace.pieces(&bytes.slice(..last)), vec![(Duration::ZERO, bytes.slice(last..))])
        }
    };
    let waiting = stream::iter(wait.map(|_| peer)).filter_map(async |peer| {
        peer.await;
        None
    });
    let trailers = Some(message.trailers.clone()).filter(|trailers| !trailers.is_empty());
    let frames = paced(before).chain(waiting).chain(paced(after));
    StreamBody::new(frames.chain(stream::iter(trailers.map(Frame::trailers))).map(Ok))
        .boxed_unsync()
}

fn paced(pieces: Vec<(Duration, Bytes)>) -> impl stream::Stream<Item = Frame<Bytes>> + Send {
    stream::iter(pieces).filter_map(|(pause, piece)| async move {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        (!piece.is_empty()).then(|| Frame::data(piece))
    })
}
