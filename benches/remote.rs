//! Calls from one silo to another over loopback, beside bare ractor's calls within a process.

mod support;

use std::{error::Error, sync::Arc};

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
const ROUNDS: usize = 9;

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
    let (before, calls) = (total(targets).await, (CALLERS * CALLS_EACH) as u64);
    let caller = |caller: usize| {
        let targets = targets.clone();
        async move {
            for call in 0..CALLS_EACH {
                targets[(caller * 31 + call * 7) % GRAINS].call_add(1).await;
            }
        }
    };
    let work = async { _ = (0..CALLERS).map(caller).collect::<JoinSet<_>>().join_all().await };
    let rate = support::rate(calls, work).await;
    assert_eq!(total(targets).await - before, calls);
    rate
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
    let local = support::runtime();
    let actors = local.block_on(bare_actors())?;
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    let (certificate, key) = (own.cert.pem(), own.signing_key.serialize_pem());
    let tls =
        Tls::trusting(certificate.as_bytes())?.identity(certificate.as_bytes(), key.as_bytes())?;

    for (name, security, workers) in [
        ("silo to silo, a worker each", Security::Plaintext, 1),
        ("the same with TLS", Security::Tls(tls), 1),
        ("silo to silo, two workers each", Security::Plaintext, 2),
    ] {
        let (near, far) = (runtime(workers)?, runtime(workers)?);
        let (_silos, grains) = near.block_on(remote_grains(security, &far))?;
        support::compare(
            name,
            ROUNDS,
            &mut || near.block_on(calls_per_second(&grains)),
            &mut [("ractor's local calls", &mut || local.block_on(calls_per_second(&actors)))],
        );
    }
    Ok(())
}
