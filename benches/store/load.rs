//! Callers that each make one call after another.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::{task::JoinHandle, time::sleep};

use crate::{data::Data, report::Sample, support::percentile, systems::Client};

pub const CALLERS: usize = 64;

/// Calls are numbered without gaps, across the callers and from one run to the next.
#[derive(Clone, Default)]
pub struct Numbers(Arc<AtomicU64>);

impl Numbers {
    pub fn from(first: u64) -> Self {
        Self(Arc::new(first.into()))
    }

    pub fn take(&self) -> u64 {
        self.0.fetch_add(1, Relaxed)
    }

    pub fn taken(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub struct Load {
    began: Instant,
    stopped: Arc<AtomicBool>,
    callers: Vec<JoinHandle<Vec<f32>>>,
}

impl Load {
    /// Starts a caller for each client. With a `pace`, they make at most so many calls a second.
    pub fn start<C: Clone + Send + 'static, F: Future<Output = ()> + Send>(
        clients: &[C],
        numbers: &Numbers,
        pace: Option<f64>,
        call: impl Fn(C, u64) -> F + Clone + Send + 'static,
    ) -> Self {
        let (began, first, stopped) =
            (Instant::now(), numbers.taken(), Arc::<AtomicBool>::default());
        let caller = |client: &C| {
            let (client, numbers) = (client.clone(), numbers.clone());
            let (call, stopped) = (call.clone(), stopped.clone());
            tokio::spawn(async move {
                let (mut millis, mut now) = (Vec::new(), Instant::now());
                while !stopped.load(Relaxed) {
                    let n = numbers.take();
                    let due =
                        pace.map(|pace| began + Duration::from_secs_f64((n - first) as f64 / pace));
                    if let Some(wait) = due.and_then(|due| due.checked_duration_since(now)) {
                        sleep(wait).await;
                        now = Instant::now();
                    }
                    call(client.clone(), n).await;
                    let asked = std::mem::replace(&mut now, Instant::now());
                    millis.push((now - asked).as_secs_f32() * 1e3);
                }
                millis
            })
        };
        Self { began, callers: clients.iter().map(caller).collect(), stopped }
    }

    /// Each call puts the record of its number.
    pub fn of_puts(clients: &[Client], numbers: &Numbers, pace: Option<f64>, data: Data) -> Self {
        Self::start(clients, numbers, pace, move |store, n| async move {
            store.put(&data.key(n), data.value(n)).await;
        })
    }

    pub async fn run_for(self, span: Duration) -> Sample {
        // Not a timer: busy callers may leave no worker free to drive one.
        tokio::task::spawn_blocking(move || std::thread::sleep(span)).await.unwrap();
        self.stop().await.sample()
    }

    pub async fn stop(self) -> Calls {
        self.stopped.store(true, Relaxed);
        let mut each = Vec::new();
        for caller in self.callers {
            each.push(caller.await.expect("every call succeeds"));
        }
        let took = self.began.elapsed();
        let mut millis = each.concat();
        Calls {
            rate: millis.len() as f64 / took.as_secs_f64(),
            p99: percentile(&mut millis, 99),
            longest: percentile(&mut millis, 100),
        }
    }
}

/// Times are in milliseconds.
pub struct Calls {
    pub rate: f64,
    pub p99: f64,
    pub longest: f64,
}

impl Calls {
    pub fn sample(&self) -> Sample {
        Sample::new(self.rate).with("ms p99", self.p99)
    }
}
