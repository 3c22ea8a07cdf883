//! Grain calls beside bare ractor, and beside actix with `--features peers`.

#![allow(clippy::disallowed_methods, reason = "benchmarks run on the real clock")]

#[cfg(feature = "peers")]
mod actix_peer;
mod features;
mod grains;
mod ractor_peer;
#[path = "../support/mod.rs"]
mod support;

use support::{compare, rate};
use tokio::{
    runtime::Runtime,
    sync::{mpsc, oneshot},
    task::JoinHandle,
};

const ROUNDS: usize = 5;

/// A counter in one of the runtimes.
trait Counter: Clone + Send + Sync + 'static {
    /// Adds, and returns the total.
    fn add(&self, n: u64) -> impl Future<Output = u64> + Send;

    /// Starts a caller, where this runtime is fastest.
    fn spawn(caller: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        tokio::spawn(caller)
    }
}

/// Another task, for a handler to wait for.
#[derive(Clone)]
struct Echo(mpsc::UnboundedSender<(u64, oneshot::Sender<u64>)>);

impl Echo {
    fn spawn() -> Self {
        let (sender, mut requests) = mpsc::unbounded_channel::<(u64, oneshot::Sender<u64>)>();
        tokio::spawn(async move {
            while let Some((n, reply)) = requests.recv().await {
                reply.send(n).expect("the handler waits");
            }
        });
        Self(sender)
    }

    async fn echo(&self, n: u64) -> u64 {
        let (reply, echoed) = oneshot::channel();
        self.0.send((n, reply)).expect("the task runs");
        echoed.await.expect("the task answers")
    }
}

/// Calls per second from spawned callers, each of which strides over all of the counters.
async fn call_rate<C: Counter>(counters: Vec<C>, callers: usize, calls: usize) -> f64 {
    let counters = std::sync::Arc::new(counters);
    for counter in counters.iter() {
        counter.add(0).await;
    }
    let each = calls / callers;
    let caller = |first: usize| {
        let counters = counters.clone();
        C::spawn(async move {
            for counter in counters.iter().cycle().skip(first * 37).step_by(7).take(each) {
                counter.add(1).await;
            }
        })
    };
    let rate = rate((each * callers) as u64, async {
        for task in (0..callers).map(caller).collect::<Vec<_>>() {
            task.await.expect("the caller finishes");
        }
    })
    .await;
    let mut total = 0;
    for counter in counters.iter() {
        total += counter.add(0).await;
    }
    assert_eq!(total, (each * callers) as u64);
    rate
}

/// How many counters a second are made and called once. They are returned, still active.
async fn activation_rate<C: Counter, F: Future<Output = C>>(
    count: u64,
    make: impl Fn(u64) -> F,
) -> (f64, Vec<C>) {
    let mut counters = Vec::with_capacity(count as usize);
    let work = async {
        for key in 0..count {
            let counter = make(key).await;
            assert_eq!(counter.add(key).await, key);
            counters.push(counter);
        }
    };
    (rate(count, work).await, counters)
}

/// Runs on a worker, as a program's own tasks do.
fn on_worker(runtime: &Runtime, work: impl Future<Output = f64> + Send + 'static) -> f64 {
    runtime.block_on(runtime.spawn(work)).expect("the benchmark finishes")
}

fn main() {
    let runtime = &support::runtime();
    // First, before freed memory can hide the growth.
    if support::is_selected("bytes per idle grain")
        && let Some(bytes) = runtime.block_on(grains::idle_bytes(1_000_000))
    {
        println!("bytes per idle grain: {bytes}");
    }
    let shapes = [
        ("1 caller, 1 grain", 1, 1),
        ("256 callers, 1000 grains", 256, 1000),
        ("256 callers, 1 grain", 256, 1),
    ];
    for (name, callers, counters) in shapes {
        compare(
            name,
            ROUNDS,
            &mut || on_worker(runtime, grains::calls(counters, callers, 3_000_000)),
            &mut [
                ("ractor", &mut || {
                    on_worker(runtime, ractor_peer::calls(counters, callers, 500_000, false))
                }),
                #[cfg(feature = "peers")]
                ("actix", &mut || actix_peer::calls(counters, callers, 1_000_000)),
            ],
        );
    }
    compare(
        "1 caller, the handler awaits another task",
        ROUNDS,
        &mut || on_worker(runtime, grains::waiting_calls(300_000)),
        &mut [("ractor", &mut || on_worker(runtime, ractor_peer::calls(1, 1, 300_000, true)))],
    );
    compare(
        "activations",
        ROUNDS,
        &mut || on_worker(runtime, grains::activations(200_000)),
        &mut [
            ("ractor", &mut || on_worker(runtime, ractor_peer::activations(50_000))),
            #[cfg(feature = "peers")]
            ("actix", &mut || actix_peer::activations(200_000)),
        ],
    );
    runtime.block_on(features::run());
}
