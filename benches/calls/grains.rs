//! The counter as a grain, on one silo with default settings.

use std::sync::Arc;

use grainery::{Grain, Silo, storage::Memory};

use crate::{Counter, Echo, activation_rate, call_rate, support::resident_bytes};

#[derive(Grain)]
#[grain(name = "tally", key = u64)]
struct Tally {
    total: u64,
}

#[grainery::methods]
impl Tally {
    pub async fn increase(&mut self, n: u64) -> u64 {
        self.total += n;
        self.total
    }
}

impl Counter for TallyRef {
    async fn add(&self, n: u64) -> u64 {
        self.increase(n).await.expect("the call succeeds")
    }
}

#[derive(Grain)]
#[grain(name = "waiting-tally", key = u64)]
struct WaitingTally {
    total: u64,
    #[inject]
    echo: Echo,
}

#[grainery::methods]
impl WaitingTally {
    pub async fn increase(&mut self, n: u64) -> u64 {
        self.total += self.echo.echo(n).await;
        self.total
    }
}

impl Counter for WaitingTallyRef {
    async fn add(&self, n: u64) -> u64 {
        self.increase(n).await.expect("the call succeeds")
    }
}

async fn silo() -> Silo {
    let builder = Silo::builder().storage(Arc::new(Memory::default())).service(Echo::spawn());
    builder.grain::<Tally>().grain::<WaitingTally>().start().await.expect("the silo starts")
}

pub async fn calls(grains: u64, callers: usize, calls: usize) -> f64 {
    let silo = silo().await;
    call_rate((0..grains).map(|key| silo.grain::<Tally>(key)).collect(), callers, calls).await
}

pub async fn waiting_calls(calls: usize) -> f64 {
    let silo = silo().await;
    call_rate(vec![silo.grain::<WaitingTally>(0)], 1, calls).await
}

pub async fn activations(count: u64) -> f64 {
    let silo = silo().await;
    let client = silo.client();
    activation_rate(count, move |key| std::future::ready(client.grain::<Tally>(key))).await.0
}

pub async fn idle_bytes(count: u64) -> Option<u64> {
    let (silo, before) = (silo().await, resident_bytes()?);
    for key in 0..count {
        silo.grain::<Tally>(key).add(1).await;
    }
    let grown = resident_bytes()? - before;
    assert_eq!(silo.activations().len() as u64, count);
    Some(grown / count)
}
