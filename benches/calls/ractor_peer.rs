//! The counter as a bare ractor actor.

use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};

use crate::{Counter, Echo, activation_rate, call_rate};

struct Tally(Option<Echo>);

pub struct Add(u64, RpcReplyPort<u64>);

impl Actor for Tally {
    type Msg = Add;
    type State = u64;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Add>, (): ()) -> Result<u64, ActorProcessingErr> {
        Ok(0)
    }

    async fn handle(
        &self,
        _: ActorRef<Add>,
        Add(n, reply): Add,
        total: &mut u64,
    ) -> Result<(), ActorProcessingErr> {
        *total += match &self.0 {
            Some(echo) => echo.echo(n).await,
            None => n,
        };
        Ok(reply.send(*total)?)
    }
}

impl Counter for ActorRef<Add> {
    async fn add(&self, n: u64) -> u64 {
        self.call(|reply| Add(n, reply), None).await.expect("the actor runs").expect("it answers")
    }
}

async fn spawn(echo: Option<Echo>) -> ActorRef<Add> {
    Actor::spawn(None, Tally(echo), ()).await.expect("the actor starts").0
}

async fn stop(actors: Vec<ActorRef<Add>>) {
    for actor in actors {
        actor.stop_and_wait(None, None).await.expect("the actor stops");
    }
}

pub async fn calls(count: u64, callers: usize, calls: usize, waits: bool) -> f64 {
    let mut actors = Vec::new();
    for _ in 0..count {
        actors.push(spawn(waits.then(Echo::spawn)).await);
    }
    let rate = call_rate(actors.clone(), callers, calls).await;
    stop(actors).await;
    rate
}

pub async fn activations(count: u64) -> f64 {
    let (rate, actors) = activation_rate(count, |_| spawn(None)).await;
    stop(actors).await;
    rate
}
