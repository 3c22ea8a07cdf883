//! Calls from one silo to another over loopback, beside bare ractor's calls within a process.
#![expect(clippy::disallowed_methods, reason = "a benchmark reads the real clock")]

use std::{error::Error, sync::Arc, time::Instant};

use grainery::{
    Grain, Silo,
    storage::Memory,
    tcp::{Security, Tcp, Tls},
};
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::{
    runtime::{Builder, Runtime},
    task::JoinSet,
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const CALLERS: usize = 256;
const GRAINS: usize = 1000;
const CALLS_EACH: usize = 1000;
const ROUNDS: usize = 7;

#[derive(Grain)]
#[grain(name = "counter", key = u64)]
struct Counter {
    total: u64,
}

#[grainery::methods]
impl Counter {
    pub fn add(&mut self, n: u64) -> u64 {
        self.total += n;
        self.total
    }
}

struct Bare;

impl Actor for Bare {
    type Msg = (u64, RpcReplyPort<u64>);
    type State = u64;
    type Arguments = ();

    async fn pre_start(
        &self,
        _: ActorRef<Self::Msg>,
        (): (),
    ) -> std::result::Result<u64, ActorProcessingErr> {
        Ok(0)
    }

    async fn handle(
        &self,
        _: ActorRef<Self::Msg>,
        (n, reply): Self::Msg,
        total: &mut u64,
    ) -> std::result::Result<(), ActorProcessingErr> {
        *total += n;
        Ok(reply.send(*total)?)
    }
}

trait Target: Send + Sync + 'static {
    fn call_add(&self, n: u64) -> impl Future<Output = u64> + Send;
}

impl Target for CounterRef {
    async fn call_add(&self, n: u64) -> u64 {
        self.add(n).await.expect("the grain answers")
    }
}

impl Target for ActorRef<<Bare as Actor>::Msg> {
    async fn call_add(&self, n: u64) -> u64 {
        ractor::call!(self, |n, reply| (n, reply), n).expect("the actor answers")
    }
}

async fn total(targets: &[impl Target]) -> u64 {
    futures::future::join_all(targets.iter().map(|target| target.call_add(0))).await.iter().sum()
}

async fn calls_per_second(targets: &Arc<[impl Target]>) -> f64 {
    let (before, started) = (total(targets).await, Instant::now());
    let caller = |caller: usize| {
        let targets = targets.clone();
        async move {
            for call in 0..CALLS_EACH {
                targets[(caller * 31 + call * 7) % GRAINS].call_add(1).await;
            }
        }
    };
    (0..CALLERS).map(caller).collect::<JoinSet<_>>().join_all().await;
    let (seconds, calls) = (started.elapsed().as_secs_f64(), (CALLERS * CALLS_EACH) as u64);
    assert_eq!(total(targets).await - before, calls);
    calls as f64 / seconds
}

/// Two silos, and references on the first to grains that live on the second.
async fn remote_grains(
    security: Security,
    far_runtime: &Runtime,
) -> Result<([Silo; 2], Arc<[CounterRef]>)> {
    let tcp = Tcp::new("a secret for the benchmark", security).listen("127.0.0.1:0".parse()?);
    let builder = Silo::builder().storage(Arc::new(Memory::default())).transport(Arc::new(tcp));
    let builder = builder.grain::<Counter>();
    let far = far_runtime.spawn(builder.clone().start()).await??;
    let near = builder.start().await?;
    let mut grains = Vec::new();
    for key in 0..GRAINS as u64 {
        let grain = near.grain::<Counter>(key);
        grain.move_to(&far.id()).await?;
        assert_eq!(grain.location().await?, far.id());
        grains.push(grain);
    }
    Ok(([near, far], grains.into()))
}

async fn bare_actors() -> Result<Arc<[impl Target]>> {
    let mut actors = Vec::new();
    for _ in 0..GRAINS {
        actors.push(Actor::spawn(None, Bare, ()).await?.0);
    }
    Ok(actors.into())
}

fn runtime(workers: usize) -> Result<Runtime> {
    Ok(Builder::new_multi_thread().worker_threads(workers).enable_all().build()?)
}

fn main() -> Result {
    let (shared, first, second) = (runtime(2)?, runtime(1)?, runtime(1)?);
    let actors = shared.block_on(bare_actors())?;
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    let (certificate, key) = (own.cert.pem(), own.signing_key.serialize_pem());
    let tls =
        Tls::trusting(certificate.as_bytes())?.identity(certificate.as_bytes(), key.as_bytes())?;

    for (name, security, near, far) in [
        ("a worker each, as in two processes", Security::Plaintext, &first, &second),
        ("the same with TLS", Security::Tls(tls), &first, &second),
        ("sharing two workers", Security::Plaintext, &shared, &shared),
    ] {
        let (_silos, grains) = near.block_on(remote_grains(security, far))?;
        let round = |_| {
            (near.block_on(calls_per_second(&grains)), shared.block_on(calls_per_second(&actors)))
        };
        let mut pairs: Vec<_> = (0..ROUNDS).map(round).collect();
        pairs.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
        let (remote, local) = pairs[ROUNDS / 2];
        let ratio = remote / local;
        println!("{name:<36}{remote:>9.0} calls/s  {ratio:.2}x ractor's local {local:.0}");
    }
    Ok(())
}
