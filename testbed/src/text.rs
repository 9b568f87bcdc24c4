//! The one place where a user's file becomes text.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use crate::limits::Limit;

const GZIP: &[u8] = b"\x1f\x8b";
/// The first bytes of other compressed formats, and the command that unpacks each.
const PACKED: [(&[u8], &str); 4] = [
    (b"\x28\xb5\x2f\xfd", "zstdcat"),
    (b"\xfd7zXZ", "xzcat"),
    (b"BZh", "bzcat"),
    (b"PK\x03\x04", "unzip -p"),
];

/// Opens a text file, gzipped or not, in UTF-8 or (as PowerShell writes it) UTF-16 with a
/// byte-order mark. The path `-` is standard input.
pub fn open(path: &Path) -> Result<impl BufRead + use<>> {
    if path.is_dir() {
        bail!("it is a folder; name the files in it");
    }
    let file: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    decode(file)
}

/// What [`open`] does, for bytes from anywhere.
pub fn decode<'a, R: Read + 'a>(mut bytes: R) -> Result<Box<dyn BufRead + 'a>> {
    let mut head = Vec::new();
    bytes.by_ref().take(8).read_to_end(&mut head)?;
    if let Some((_, unpack)) = PACKED.iter().find(|(magic, _)| head.starts_with(magic)) {
        bail!("only gzip is unpacked here; pipe it through `{unpack}` and name the file `-`");
    }
    let gzipped = head.starts_with(GZIP);
    let whole = Cursor::new(head).chain(bytes);
    let plain: Box<dyn Read> =
        if gzipped { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
    Ok(Box::new(BufReader::with_capacity(1 << 16, text)))
}

/// The whole of an opened file, with `\n` for every kind of line end. It stops reading as soon as
/// the file is over the limit, or shows that it is not text.
pub fn read_all(mut file: impl BufRead, limit: &Limit) -> Result<String> {
    let mut bytes = Vec::new();
    while let piece @ [_, ..] = file.fill_buf()? {
        ensure!(!piece.contains(&0), "it is not UTF-8 text; save the file as UTF-8");
        let length = piece.len();
        limit.check_bytes(bytes.len() + length)?;
        bytes.extend_from_slice(piece);
        file.consume(length);
    }
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + memchr::memchr_iter(b'\n', good).count();
        anyhow!("line {line} is not UTF-8; save the file as UTF-8")
    })?;
    if text.contains('\r') {
        text = text.replace("\r\n", "\n");
        text = text.replace('\r', "\n");
    }
    // A tool that reads a byte-order mark as text writes a second one before it.
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    // DOS tools end a file with Ctrl-Z.
    text.truncate(text.trim_end_matches('\x1a').len());
    Ok(text)
}
