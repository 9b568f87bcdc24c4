//! Streams that last for exactly as long as a test needs them to.

use anyhow::Result;
use tokenclock::client::{Call, Client, Reply};
use tokenclock::mock::ms;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

const HEAD: &[u8] =
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n";
const TOKEN: &[u8] = b"data: {\"choices\":[{\"index\":0,\"delta\":{\"content\":\"word \"}}]}\n\n";
const END: &[u8] = b"data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";

/// A backend that answers only the calls made with [`Source::stream`].
pub struct Source(TcpListener);

/// A call whose backend sends tokens until it is told otherwise.
pub struct Stream {
    last_bytes: oneshot::Sender<&'static [u8]>,
    backend: JoinHandle<u64>,
    client: JoinHandle<Reply>,
}

impl Source {
    pub async fn start() -> Result<Self> {
        Ok(Self(TcpListener::bind("127.0.0.1:0").await?))
    }

    pub fn url(&self) -> Result<String> {
        Ok(format!("http://{}", self.0.local_addr()?))
    }

    /// Returns once the call has reached this backend through `proxy`.
    pub async fn stream(&self, proxy: &str) -> Result<Stream> {
        let (http, proxy) = (Client::loopback()?, proxy.to_owned());
        let client = tokio::spawn(async move { http.send(proxy, &Call::chat()).await });
        let (connection, _) = tokio::time::timeout(ms(30_000), self.0.accept()).await??;
        let (last_bytes, mut told) = oneshot::channel();
        let backend = tokio::spawn(async move {
            let (mut request, mut response) = connection.into_split();
            let closed =
                tokio::spawn(
                    async move { tokio::io::copy(&mut request, &mut tokio::io::sink()).await },
                );
            let mut tokens = 0;
            let _ = response.write_all(HEAD).await;
            let last_bytes = loop {
                tokens += u64::from(response.write_all(TOKEN).await.is_ok());
                if let Ok(last_bytes) = tokio::time::timeout(ms(25), &mut told).await {
                    break last_bytes.unwrap_or_default();
                }
            };
            if last_bytes == END {
                let _ = response.write_all(END).await;
                let _ = response.shutdown().await;
            }
            let _ = closed.await;
            tokens
        });
        Ok(Stream { last_bytes, backend, client })
    }
}

impl Stream {
    /// Ends the answer properly, and checks that the client got all of it.
    pub async fn finish(self) -> Result<()> {
        let (reply, sent) = self.end_with(END).await?;
        assert!(reply.is_complete(), "{reply:?}");
        assert_eq!(reply.tokens, sent);
        Ok(())
    }

    /// Goes silent, and returns what the client got.
    pub async fn stall(self) -> Result<Reply> {
        Ok(self.end_with(b"").await?.0)
    }

    async fn end_with(self, last_bytes: &'static [u8]) -> Result<(Reply, u64)> {
        let _ = self.last_bytes.send(last_bytes);
        let both = async { Ok((self.client.await?, self.backend.await?)) };
        tokio::time::timeout(ms(30_000), both).await?
    }
}
