//! The counter as an actix actor, with its callers on the same thread, where actix is fastest.

use actix::{Actor, Addr, Context, Handler, Message, System};

use crate::{Counter, activation_rate, call_rate};

pub struct Tally(u64);

struct Add(u64);

impl Message for Add {
    type Result = u64;
}

impl Actor for Tally {
    type Context = Context<Self>;
}

impl Handler<Add> for Tally {
    type Result = u64;

    fn handle(&mut self, Add(n): Add, _: &mut Context<Self>) -> u64 {
        self.0 += n;
        self.0
    }
}

impl Counter for Addr<Tally> {
    async fn add(&self, n: u64) -> u64 {
        self.send(Add(n)).await.expect("the actor answers")
    }

    fn spawn(caller: impl Future<Output = ()> + Send + 'static) -> tokio::task::JoinHandle<()> {
        actix::spawn(caller)
    }
}

/// On a task of the system's own, so that a reply does not wake the thread through its driver.
fn run(work: impl Future<Output = f64> + 'static) -> f64 {
    System::new().block_on(async { actix::spawn(work).await.expect("the benchmark finishes") })
}

pub fn calls(count: u64, callers: usize, calls: usize) -> f64 {
    run(
        async move { call_rate((0..count).map(|_| Tally(0).start()).collect(), callers, calls).await },
    )
}

pub fn activations(count: u64) -> f64 {
    run(async move { activation_rate(count, |_| async { Tally(0).start() }).await.0 })
}
