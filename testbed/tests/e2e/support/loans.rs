//! Lends each Envoy to one test after another.
//!
//! Nearly all the cost of starting Envoy is compiling the module, which V8 does once per process.
//! Under a new `vm_id` the filter gets new VMs and empty shared data, so a test inherits nothing
//! but the names of Envoy's metrics.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, LazyLock, Mutex};

use anyhow::{Result, ensure};
use tokenclock::envoy::{Envoy, Spec, bootstrap};
use tokio::runtime::Runtime;

use super::*;

/// What a [`Spec`] has for a mock's URL until that is known.
pub fn stand_in_url(name: &str) -> String {
    format!("http://{name}.invalid:1")
}

/// Each mock's name, and what it plays.
pub type Mocks = Vec<(String, Script)>;

const MOST_IDLE: usize = 16;

static IDLE: Mutex<Vec<Proxy>> = Mutex::new(Vec::new());

/// Backends outlive the test that started them, and so its runtime.
static BACKENDS: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

struct Proxy {
    /// Everything about it that only a restart could change.
    shape: String,
    envoy: Envoy,
    backends: Vec<Arc<Backend>>,
    loans: u32,
}

/// An Envoy that is lent again when a test that has passed drops it.
pub struct Loan(Option<Proxy>);

impl Loan {
    /// Runs `spec`, and fills in its backends' URLs. A `fresh` Envoy has served no other test.
    pub async fn take(spec: &mut Spec, mocks: Mocks, fresh: bool) -> Result<Self> {
        let bootstrap = bootstrap::reloadable(spec, "filter".as_ref())?;
        let shape = format!("{bootstrap} {:?} {}", spec.launch, mocks.len());
        let proxy = tokio::select! {
            biased;
            proxy = wait_for_idle(&shape), if !fresh => proxy.renew(spec, mocks).await?,
            _turn = seats::turn() => Proxy::start(shape.clone(), spec, mocks).await?,
        };
        Ok(Self(Some(proxy)))
    }

    /// Stops Envoy, which then serves no other test.
    pub fn stop(&mut self) {
        self.0 = None;
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.0.is_none()
    }

    pub fn backends(&self) -> Vec<Arc<Backend>> {
        self.0.as_ref().unwrap().backends.clone()
    }
}

async fn wait_for_idle(shape: &str) -> Proxy {
    loop {
        let found = IDLE.lock().unwrap().extract_if(.., |proxy| proxy.shape == shape).next();
        match found {
            Some(proxy) => return proxy,
            None => sleep(ms(50)).await,
        }
    }
}

impl Proxy {
    async fn start(shape: String, spec: &mut Spec, mocks: Mocks) -> Result<Self> {
        let mut backends = Vec::new();
        for (name, script) in mocks {
            let start = async move { Backend::start(&name, script).await };
            backends.push(Arc::new(BACKENDS.spawn(start).await??));
        }
        fill_in_urls(spec, &backends);
        let envoy = Envoy::start(spec.clone()).await?;
        Ok(Self { shape, envoy, backends, loans: 1 })
    }

    async fn renew(mut self, spec: &mut Spec, mocks: Mocks) -> Result<Self> {
        self.loans += 1;
        fill_in_urls(spec, &self.backends);
        spec.plugin_name = format!("{}-{}", spec.plugin_name, self.loans);

        // Whatever the last test left running ends here.
        join_all(self.backends.iter().map(|backend| backend.stop())).await;
        self.wait_for_zero("http.(front|tokenclock_inner).downstream_rq_active").await?;
        self.wait_for_zero("upstream_rq_active").await?;
        self.wait_for_zero("filesystem.write_total_buffered").await?;
        for log in [self.envoy.log_path(), self.envoy.access_log_path()] {
            std::fs::File::create(log)?;
        }
        let reset = format!("{}/reset_counters", self.envoy.admin_url());
        tokenclock::http::loopback_builder()
            .build()?
            .post(reset)
            .send()
            .await?
            .error_for_status()?;

        self.envoy.update(|running| *running = spec.clone()).await?;
        for (backend, (_, script)) in self.backends.iter().zip(mocks) {
            backend.renew(script).await?;
        }
        Ok(self)
    }

    async fn wait_for_zero(&self, gauges: &str) -> Result<()> {
        let deadline = Instant::now() + secs(30);
        loop {
            let values = self.envoy.admin(&format!("/stats?filter={gauges}")).await?;
            if values.lines().all(|line| line.ends_with(": 0")) {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "an earlier test has left Envoy busy:\n{values}");
            sleep(ms(20)).await;
        }
    }
}

fn fill_in_urls(spec: &mut Spec, backends: &[Arc<Backend>]) {
    for known in &mut spec.backends {
        for url in known.urls.iter_mut().flatten().chain([&mut known.url]) {
            for backend in backends {
                *url = url.replace(&stand_in_url(backend.name()), &backend.url());
            }
        }
    }
}

impl Deref for Loan {
    type Target = Envoy;

    fn deref(&self) -> &Envoy {
        &self.0.as_ref().unwrap().envoy
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut Envoy {
        &mut self.0.as_mut().unwrap().envoy
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // Dropped during a panic, Envoy prints its logs.
        if let Some(proxy) = self.0.take().filter(|_| !std::thread::panicking()) {
            let mut idle = IDLE.lock().unwrap();
            idle.insert(0, proxy);
            idle.truncate(MOST_IDLE);
        }
    }
}
