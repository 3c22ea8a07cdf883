//! Two sites in separate processes.

use std::{cell::Cell, time::Duration};

use tokio::time::sleep;

use super::ROUNDS;
use crate::{
    data::{Data, keys, scramble},
    load::{CALLERS, Load, Numbers},
    report::{Sample, row},
    systems::{
        Client, Replica, Server,
        System::{self, Embedded, Grpc, GrpcTls, Postgres, Valkey, ValkeyPipelined},
        process::until,
    },
};

const DATA: Data = Data::USUAL;
const WRITING: Duration = Duration::from_secs(2);
/// For what a load leaves running in the background.
const SETTLING: Duration = Duration::from_millis(500);

pub async fn run() {
    row("seed an idle replica", ROUNDS, &[Grpc, Valkey, Postgres], async |system| {
        seed(system, keys()).await
    })
    .await;
    row("seed over TLS", ROUNDS, &[GrpcTls, Valkey], async |system| seed(system, keys()).await)
        .await;

    // Valkey goes first and writes as fast as it can. Grainery is then given that rate.
    let pace = Cell::new(None);
    row("seed under live writes", ROUNDS, &[Valkey, Grpc, Postgres], async |system| {
        let (sample, writes) =
            seed_under_writes(system, pace.get().filter(|_| system == Grpc)).await;
        pace.set((system == Valkey).then_some(writes));
        sample
    })
    .await;

    let systems = [Embedded, Grpc, Valkey, ValkeyPipelined, Postgres];
    row("writes with a replica attached", ROUNDS, &systems, replicated_writes).await;
    row("catch up on a backlog", ROUNDS, &[Grpc, Postgres], catch_up).await;
    row("ten times the keys", 1, &[Grpc], ten_times).await;
}

struct Pair {
    writers: Vec<Client>,
    numbers: Numbers,
    primary: Box<dyn Server>,
    replica: Box<dyn Replica>,
    loading: Sample,
}

impl Pair {
    async fn loaded(system: System, count: u64) -> Self {
        let (primary, replica) = system.with_standby().await;
        let writers = system.clients(&*primary, CALLERS).await;
        let loading = Sample::of(count, DATA.load(&*writers[0], count)).await;
        if count > 1 {
            sleep(SETTLING).await;
        }
        Self { writers, numbers: Numbers::from(count), primary, replica, loading }
    }

    async fn seeded(system: System) -> Self {
        let mut pair = Self::loaded(system, 1).await;
        pair.replica.seed().await;
        pair.has(pair.put_one().await).await;
        pair
    }

    fn write(&self, pace: Option<f64>) -> Load {
        Load::of_puts(&self.writers, &self.numbers, pace, DATA)
    }

    async fn put_one(&self) -> Vec<u8> {
        let n = self.numbers.take();
        self.writers[0].put(&DATA.key(n), DATA.value(n)).await;
        DATA.key(n)
    }

    async fn has(&self, key: Vec<u8>) -> Client {
        let reader = self.replica.connect().await;
        until("the replica has caught up", async || reader.get(&key).await.is_some()).await;
        reader
    }

    async fn check(&self) {
        DATA.check(&*self.has(self.put_one().await).await, self.numbers.taken()).await;
    }
}

async fn seed(system: System, count: u64) -> Sample {
    let mut pair = Pair::loaded(system, count).await;
    let sample = Sample::of(count, pair.replica.seed()).await;
    DATA.check(&*pair.replica.connect().await, count).await;
    sample
}

async fn seed_under_writes(system: System, pace: Option<f64>) -> (Sample, f64) {
    let mut pair = Pair::loaded(system, keys()).await;
    let writing = pair.write(pace);
    let sample = Sample::of(keys(), pair.replica.seed()).await;
    let writes = writing.stop().await;
    pair.check().await;
    (sample.with("writes/s", writes.rate).with("ms p99", writes.p99), writes.rate)
}

async fn replicated_writes(system: System) -> Sample {
    let pair = Pair::seeded(system).await;
    let sample = pair.write(None).run_for(WRITING).await;
    let last = pair.put_one().await;
    let lag = Sample::of(1, async { drop(pair.has(last).await) }).await;
    pair.check().await;
    sample.with("ms of lag at the end", 1e3 / lag.rate)
}

/// Grainery's time includes starting the replica's process.
async fn catch_up(system: System) -> Sample {
    let mut pair = Pair::seeded(system).await;
    pair.replica.detach().await;
    let before = pair.numbers.taken();
    pair.write(None).run_for(WRITING).await;
    let last = pair.put_one().await;
    let backlog = pair.numbers.taken() - before;
    let catching_up = async {
        pair.replica.reattach().await;
        pair.has(last).await;
    };
    let sample = Sample::of(backlog, catching_up).await;
    pair.check().await;
    sample.with("records", backlog as f64)
}

async fn ten_times(system: System) -> Sample {
    let timed = async |count| {
        let mut pair = Pair::loaded(system, count).await;
        let seeding = Sample::of(count, pair.replica.seed()).await;
        let reader = pair.replica.connect().await;
        let scanning = Sample::of(count, DATA.check(&*reader, count)).await;
        let read = move |store: Client, n| async move {
            assert!(store.get(&DATA.key(scramble(n) % count)).await.is_some());
        };
        Load::start(&pair.writers, &Numbers::default(), None, read).run_for(WRITING).await;
        let seconds = [&pair.loading, &seeding, &scanning].map(|it| count as f64 / it.rate);
        (seeding, seconds, [pair.primary.peak_memory(), pair.replica.peak_memory()])
    };
    let (_, usual, _) = timed(keys()).await;
    let (seeding, seconds, [source, replica]) = timed(10 * keys()).await;
    seeding
        .with("s to load", seconds[0])
        .with("times as long to load", seconds[0] / usual[0])
        .with("to seed", seconds[1] / usual[1])
        .with("to scan", seconds[2] / usual[2])
        .with("MiB at the source", source)
        .with("MiB at the replica", replica)
}
