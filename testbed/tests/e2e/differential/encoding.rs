//! Content encodings.

use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};

#[derive(Clone, Copy, Debug)]
pub enum Encoding {
    Gzip,
    Deflate,
    Zstd,
}

impl Encoding {
    pub const ALL: [Self; 3] = [Self::Gzip, Self::Deflate, Self::Zstd];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
            Self::Zstd => "zstd",
        }
    }

    pub fn encode(self, bytes: &[u8]) -> Vec<u8> {
        // A large body stays large.
        let level = if bytes.len() > 64 << 10 { Compression::none() } else { Compression::fast() };
        match self {
            Self::Gzip => filled(GzEncoder::new(Vec::new(), level), bytes).finish().unwrap(),
            Self::Deflate => filled(ZlibEncoder::new(Vec::new(), level), bytes).finish().unwrap(),
            Self::Zstd => stored_zstd(bytes),
        }
    }
}

fn filled<W: Write>(mut encoder: W, bytes: &[u8]) -> W {
    encoder.write_all(bytes).unwrap();
    encoder
}

/// A frame with a window of 128 KiB and only raw blocks, of which the last is empty.
fn stored_zstd(bytes: &[u8]) -> Vec<u8> {
    let mut frame = vec![0x28, 0xb5, 0x2f, 0xfd, 0x00, 0x38];
    for block in bytes.chunks(128 << 10) {
        frame.extend(&(block.len() << 3).to_le_bytes()[..3]);
        frame.extend(block);
    }
    frame.extend([1, 0, 0]);
    frame
}
