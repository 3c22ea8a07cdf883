//! Damaged frames between silos. The test cluster fails a test in which anything panics.

use std::{io, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::join_all;
use grainery::{
    Placement, Silo,
    storage::Memory,
    transport::{Endpoint, InProcess, Inbox, NodeId, Refusal, Transport},
};
use grainery_sim::{self as sim, Dice, Sim};
use parking_lot::Mutex;

use crate::support::*;

/// A transport, or the inbox behind it, that damages one frame in four.
struct Noisy<T>(T, Arc<Mutex<Dice>>);

#[async_trait]
impl Transport for Noisy<Arc<dyn Transport>> {
    async fn bind(&self, generation: u64, inbox: Arc<dyn Inbox>) -> io::Result<Arc<dyn Endpoint>> {
        self.0.bind(generation, Arc::new(Noisy(inbox, self.1.clone()))).await
    }
}

impl Inbox for Noisy<Arc<dyn Inbox>> {
    fn deliver(&self, from: &NodeId, frame: Bytes) {
        let (mut frame, mut dice) = (frame.to_vec(), self.1.lock());
        let at = dice.range(0..frame.len());
        match dice.range(0..12) {
            0 => frame[at] ^= 1 << dice.range(0..8),
            1 => frame.truncate(at),
            // In MessagePack, the start of a list of four billion.
            2 => drop(frame.splice(at..at, [0xdd, 0xff, 0xff, 0xff, 0xff])),
            _ => {}
        }
        drop(dice);
        self.0.deliver(from, frame.into());
    }

    fn undelivered(&self, to: &NodeId, frame: Bytes, refusal: Refusal) {
        self.0.undelivered(to, frame, refusal);
    }

    fn broken(&self, peer: &NodeId) {
        self.0.broken(peer);
    }
}

#[sim::test(seeds = 16)]
async fn damaged_frames_fail_calls_and_panic_nothing(sim: Sim) {
    let (network, dice) = (InProcess::default(), Arc::new(Mutex::new(sim.dice())));
    let builder = Silo::builder()
        .storage(Arc::new(Memory::default()))
        .service(Log::default())
        .grain_with::<Counter>(|options| options.placement = Placement::Random);
    let mut silos = Vec::new();
    for name in ["a", "b", "c"] {
        let (seed, transport) =
            (dice.lock().range(0..u64::MAX), Noisy(network.at(name), dice.clone()));
        silos.extend(builder.clone().seed(seed).transport(Arc::new(transport)).start().await);
    }
    let call = async |n: usize| {
        let counter = silos[n % silos.len()].grain::<Counter>((n % 50).to_string());
        counter.add(1).await.and(counter.add_and_leave().await)
    };
    let results = join_all((0..200).map(call)).await;
    assert!(results.iter().any(Result::is_ok) && results.iter().any(Result::is_err));
}
