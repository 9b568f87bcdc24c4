//! A hosted backend: TLS, with a host, a path and a key of its own.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;
use tempfile::NamedTempFile;
use tokenclock::client::{Call, Client};
use tokenclock::envoy::{Backend, Envoy, Launch, Resolve, Setup, Spec, bootstrap, document};
use tokenclock::mock::{self, Script, ms};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::CryptoProvider;

use super::relay;
use crate::support::{content, seats};

/// A mock backend behind TLS, with a certificate for `name` from an authority of its own.
struct Hosted {
    mock: mock::Backend,
    port: u16,
    authority: NamedTempFile,
    server_names: Arc<Mutex<Vec<String>>>,
}

impl Hosted {
    async fn start(name: &str) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, format!("authority {}", fastrand::u64(..)));
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let authority = NamedTempFile::new()?;
        std::fs::write(&authority, issuer.pem())?;
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new([name.to_owned()])?.signed_by(&key, &issuer)?;
        tokenclock::http::builder().tls_certs_only([]).build()?;
        let provider = CryptoProvider::get_default().context("building a client installs one")?;
        let mut config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], key.into())?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];

        let mock = mock::Backend::start("hosted", Script::healthy(3, ms(1))).await?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let hosted = Self {
            port: listener.local_addr()?.port(),
            mock,
            authority,
            server_names: Arc::default(),
        };
        let (acceptor, plain, names) = (
            TlsAcceptor::from(Arc::new(config)),
            hosted.mock.address(),
            hosted.server_names.clone(),
        );
        tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                let (handshake, names) = (acceptor.accept(connection), names.clone());
                tokio::spawn(async move {
                    let mut secure = handshake.await?;
                    names
                        .lock()
                        .unwrap()
                        .extend(secure.get_ref().1.server_name().map(str::to_owned));
                    tokio::io::copy_bidirectional(
                        &mut secure,
                        &mut TcpStream::connect(plain).await?,
                    )
                    .await
                });
            }
        });
        Ok(hosted)
    }

    fn backend(&self) -> Backend {
        let url = format!("https://localhost:{}/team/v1", self.port);
        Backend {
            ca_file: Some(self.authority.path().into()),
            api_key_env: Some("HOSTED_KEY".into()),
            ..Backend::new("hosted", url)
        }
    }
}

async fn proxy(backends: Vec<Backend>, config: serde_json::Value) -> Result<Envoy> {
    let mut spec = Spec::new(Setup::TwoHops, backends, config);
    spec.launch.env.push(("HOSTED_KEY".into(), "hosted-secret".into()));
    Envoy::start(spec).await
}

fn call_with_local_keys() -> Call {
    Call::chat().header("authorization", "Bearer local-secret").header("x-api-key", "local-secret")
}

#[tokio::test]
async fn a_failover_reaches_a_hosted_backend_with_its_own_host_path_and_key() -> Result<()> {
    let _seat = seats::one().await;
    let local = mock::Backend::start("local", Script::error(500)).await?;
    let hosted = Hosted::start("localhost").await?;
    let config = json!({ "routing": { "prefer": ["local"], "fallback": ["hosted"] }, "retry": { "max_attempts": 2 } });
    let envoy = proxy(vec![Backend::new("local", local.url()), hosted.backend()], config).await?;

    let reply = Client::loopback()?.send(envoy.url(), &call_with_local_keys()).await;

    assert!(reply.is_complete() && reply.backend() == Some("hosted"), "{reply:?}");
    assert_eq!(local.requests()[0].header("authorization"), Some("Bearer local-secret"));
    let received = &hosted.mock.requests()[0];
    assert_eq!(received.path, "/team/v1/chat/completions");
    assert_eq!(received.header("host"), Some(&*format!("localhost:{}", hosted.port)));
    assert_eq!(
        (received.header("authorization"), received.header("x-api-key")),
        (Some("Bearer hosted-secret"), None)
    );
    assert_eq!(*hosted.server_names.lock().unwrap(), ["localhost"]);
    envoy.wait_for_timelines(2).await?;
    for shown in [envoy.log(), envoy.access_log(), envoy.admin("/config_dump").await?] {
        assert!(!shown.contains("-secret"));
    }
    Ok(())
}

#[tokio::test]
async fn a_key_can_have_a_header_of_its_own_over_http2() -> Result<()> {
    let _seat = seats::one().await;
    let hosted = Hosted::start("localhost").await?;
    let headers = [("X-Share".to_owned(), "100% %PATH%".to_owned())].into();
    let backend = Backend {
        api_key_header: Some("X-Api-Key".into()),
        headers,
        ..hosted.backend().with_http2()
    };
    let envoy = proxy(vec![backend], json!({})).await?;

    assert!(Client::loopback()?.send(envoy.url(), &call_with_local_keys()).await.is_complete());

    let received = &hosted.mock.requests()[0];
    assert_eq!(received.version, reqwest::Version::HTTP_2);
    assert_eq!(
        (received.header("authorization"), received.header("x-api-key")),
        (None, Some("hosted-secret"))
    );
    assert_eq!(received.header("x-share"), Some("100% %PATH%"));
    Ok(())
}

#[tokio::test]
async fn answers_are_continued_with_tls_and_http2_on_both_sides() -> Result<()> {
    const CALLS: usize = 8;
    let _seat = seats::one().await;
    let (a, b) = (Hosted::start("localhost").await?, Hosted::start("localhost").await?);
    a.mock.play(relay::breaks());
    b.mock.play(relay::the_rest());
    let backends = [("a", &a), ("b", &b)]
        .map(|(name, hosted)| Backend { name: name.into(), ..hosted.backend().with_http2() });
    let config = json!({
        "backends": { "a": {}, "b": { "continuation": "continue_final_message" } },
        "routing": { "prefer": ["a"], "fallback": ["b"], "signals": [] },
        "retry": { "max_attempts": 2, "budget_ratio": 1 },
    });
    let mut settings = document::without_comments(&bootstrap::bootstrap(&Spec::new(
        Setup::Relay,
        backends,
        config,
    ))?);
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let tls = json!({ "common_tls_context": {
        "alpn_protocols": ["h2"],
        "tls_certificates": [{
            "certificate_chain": { "inline_string": own.cert.pem() },
            "private_key": { "inline_string": own.signing_key.serialize_pem() },
        }],
    } });
    settings["static_resources"]["listeners"][0]["filter_chains"][0]["transport_socket"] =
        bootstrap::extension("tls", "transport_sockets.tls.v3.DownstreamTlsContext", tls);
    let env = vec![("HOSTED_KEY".into(), "hosted-secret".into())];
    let envoy = Envoy::start_raw(&settings, &Launch { env, ..Launch::default() }).await?;
    let trusted = [reqwest::Certificate::from_der(own.cert.der())?];
    let client = tokenclock::http::loopback_builder().tls_certs_only(trusted);
    let client = Client::from(client.http2_prior_knowledge().build()?);
    let (url, call) = (envoy.url().replace("http://", "https://"), call_with_local_keys());

    let replies =
        futures_util::future::join_all((0..CALLS).map(|_| client.send(&url, &call))).await;

    for reply in replies {
        assert!(reply.is_complete() && content(&reply) == relay::WHOLE, "{reply:?}");
    }
    let stats = envoy.stats().await?;
    assert_eq!(stats["http.front.downstream_rq_http2_total"], CALLS as u64);
    assert_eq!(stats["http.front.downstream_cx_ssl_total"], 1);
    for received in a.mock.requests().iter().chain(&b.mock.requests()) {
        assert_eq!(received.version, reqwest::Version::HTTP_2);
        assert_eq!(received.path, "/team/v1/chat/completions");
        assert_eq!(received.header("authorization"), Some("Bearer hosted-secret"));
    }
    assert_eq!([a, b].map(|hosted| hosted.mock.counts().requests), [CALLS; 2]);
    Ok(())
}

#[tokio::test]
async fn no_request_goes_to_a_server_with_the_wrong_name_or_authority() -> Result<()> {
    let _seat = seats::one().await;
    let (misnamed, untrusted) =
        (Hosted::start("other.test").await?, Hosted::start("localhost").await?);
    let wrong_authority = Backend { ca_file: misnamed.backend().ca_file, ..untrusted.backend() };
    for (hosted, backend) in [(&misnamed, misnamed.backend()), (&untrusted, wrong_authority)] {
        let envoy = proxy(vec![backend], json!({})).await?;
        assert_eq!(Client::loopback()?.send(envoy.url(), &Call::chat()).await.status, Some(503));
        assert!(
            envoy
                .wait_for_log("backend hosted failed")
                .await?
                .contains("CERTIFICATE_VERIFY_FAILED")
        );
        assert_eq!(hosted.mock.counts().requests, 0);
    }
    Ok(())
}

#[tokio::test]
async fn each_replica_must_have_a_certificate_for_its_own_host() -> Result<()> {
    let _seat = seats::one().await;
    let by_name = Hosted::start("localhost").await?;
    let by_address = Hosted::start("127.0.0.1").await?;
    // Its certificate would do for a sibling.
    let misnamed = Hosted::start("localhost").await?;
    let replicas = [(&by_name, "localhost"), (&by_address, "127.0.0.1"), (&misnamed, "127.0.0.1")];
    let authorities = NamedTempFile::new()?;
    let pems = replicas.map(|(it, _)| std::fs::read_to_string(&it.authority).unwrap());
    std::fs::write(&authorities, pems.concat())?;
    let urls = replicas.map(|(replica, host)| format!("https://{host}:{}", replica.port));
    let pool = Backend { ca_file: Some(authorities.path().into()), ..Backend::pool("a", urls) };
    let envoy = proxy(vec![pool], json!({})).await?;

    super::pools::list_models(envoy.url(), 6).await?;

    assert_eq!(replicas.map(|(replica, _)| replica.mock.counts().requests), [2, 2, 0]);
    assert_eq!(by_name.server_names.lock().unwrap()[0], "localhost");
    assert!(by_address.server_names.lock().unwrap().is_empty());
    let host = format!("127.0.0.1:{}", by_address.port);
    assert_eq!(by_address.mock.requests()[0].header("host"), Some(&*host));
    Ok(())
}

#[tokio::test]
async fn a_pool_by_name_is_verified_by_that_name() -> Result<()> {
    let _seat = seats::one().await;
    let hosted = Hosted::start("localhost").await?;
    let pool = Backend { resolve: Some(Resolve::All), ..hosted.backend() };
    let envoy = proxy(vec![pool], json!({})).await?;
    assert!(Client::loopback()?.send(envoy.url(), &Call::chat()).await.is_complete());
    assert_eq!(*hosted.server_names.lock().unwrap(), ["localhost"]);
    Ok(())
}
