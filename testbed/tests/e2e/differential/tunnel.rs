//! The bytes that follow an upgrade. Envoy does not read them, so they need not be WebSocket frames.

use std::io::Result;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::case::Message;
use super::record::{Part, Record, Side};

pub async fn send(socket: &mut (impl AsyncWrite + Unpin), message: &Message) -> Result<()> {
    for (pause, piece) in message.pace.pieces(&message.bytes()) {
        tokio::time::sleep(pause).await;
        socket.write_all(&piece).await?;
    }
    Ok(())
}

/// Reads as many bytes as the message has.
pub async fn receive(
    socket: &mut (impl AsyncRead + Unpin),
    message: &Message,
    record: &Record,
    side: Side,
) -> Result<()> {
    let mut bytes = vec![0; message.bytes().len()];
    socket.read_exact(&mut bytes).await?;
    record.note(side, Part::Body, bytes);
    Ok(())
}

pub async fn wait_for_close(socket: &mut (impl AsyncRead + Unpin)) {
    _ = socket.read(&mut [0]).await;
}
