//! A seeded schedule of faults.

use std::{pin::pin, rc::Rc, time::Duration};

use futures::{
    FutureExt,
    future::{Either, LocalBoxFuture, join, join_all, select},
};
use grainery_runtime::Result;
use tokio::time::sleep;

use crate::{Dice, Mishap, Sim};

/// How often chaos looks for silos that were declared dead.
const REVIVAL_INTERVAL: Duration = Duration::from_secs(1);

/// Begins the line of the trace that announces a fault.
pub(crate) const FAULT_NOTE: &str = "chaos fault";

type OwnFault<'a> = Box<dyn Fn(Dice) -> LocalBoxFuture<'a, ()> + 'a>;

/// Injects faults at seeded times into every cluster of a simulation, and then recovers.
///
/// When a test with chaos fails, the schedule is shrunk to the faults that the failure needs.
#[must_use = "chaos does nothing until it is run"]
pub struct Chaos<'a> {
    sim: &'a Sim,
    faults: usize,
    span: Duration,
    mishaps: Vec<Mishap>,
    own: Vec<(String, OwnFault<'a>)>,
}

impl<'a> Chaos<'a> {
    pub(crate) fn new(sim: &'a Sim) -> Self {
        let mishaps = Mishap::USUAL.to_vec();
        Self { sim, faults: 12, span: Duration::from_secs(60), mishaps, own: Vec::new() }
    }

    /// Sets how many faults there are, which is otherwise 12.
    pub fn faults(self, faults: usize) -> Self {
        Self { faults, ..self }
    }

    /// Sets the time within which faults begin and end, which is otherwise a minute.
    pub fn over(self, span: Duration) -> Self {
        Self { span, ..self }
    }

    /// Picks from these kinds of fault alone, besides the test's own. One that is listed twice is
    /// picked twice as often.
    pub fn only(self, mishaps: impl IntoIterator<Item = Mishap>) -> Self {
        Self { mishaps: mishaps.into_iter().collect(), ..self }
    }

    /// Picks from these kinds of fault as well.
    pub fn with(mut self, mishaps: impl IntoIterator<Item = Mishap>) -> Self {
        self.mishaps.extend(mishaps);
        self
    }

    /// Never picks these kinds of fault.
    pub fn without(mut self, mishaps: impl IntoIterator<Item = Mishap>) -> Self {
        for unwanted in mishaps {
            self.mishaps.retain(|mishap| *mishap != unwanted);
        }
        self
    }

    /// Adds a kind of fault of the test's own, as likely as each other kind. To last a while, it
    /// can sleep and then undo itself. It shrinks best if it takes every choice from its dice.
    pub fn fault(mut self, name: impl Into<String>, inject: impl AsyncFn(&mut Dice) + 'a) -> Self {
        let inject = Rc::new(inject);
        let boxed = move |mut dice: Dice| {
            let inject = inject.clone();
            async move { inject(&mut dice).await }.boxed_local()
        };
        self.own.push((name.into(), Box::new(boxed)));
        self
    }

    /// Runs the schedule, and then [recovers](Sim::recover).
    pub async fn run(self) -> Result<()> {
        let mut dice = self.sim.dice();
        // Each fault has dice of its own, so that removing one leaves the others as they were.
        let faults: Vec<_> = (0..self.faults)
            .filter_map(|_| {
                let dice = dice.fork();
                self.sim.schedule_fault().map(|number| self.inject(number, dice))
            })
            .collect();
        let schedule = pin!(join(join_all(faults), self.sim.advance(self.span)));
        if let Either::Right((never, _)) = select(schedule, pin!(self.keep_reviving())).await {
            match never {}
        }
        self.sim.recover().await
    }

    /// Runs the schedule beside `workload`, and gives the workload's output once both are done.
    /// Recovery does not wait for the workload, so that can retry until it succeeds.
    pub async fn during<T>(self, workload: impl Future<Output = T>) -> Result<T> {
        let (recovered, output) = join(self.run(), workload).await;
        recovered.map(|()| output)
    }

    async fn inject(&self, number: usize, mut dice: Dice) {
        let kinds = self.mishaps.len() + self.own.len();
        if kinds == 0 {
            return;
        }
        let start = self.span.mul_f64(dice.range(0.0..1.0));
        // A blip, an outage that timeouts notice, or one that gets a silo declared dead.
        let longest = *dice.pick(&[1_000, 10_000, 40_000]);
        let length = dice.millis(longest / 10..longest).min(self.span - start);
        let kind = dice.range(0..kinds);
        sleep(start).await;
        match kind.checked_sub(self.mishaps.len()).map(|index| &self.own[index]) {
            Some((name, inject)) => {
                self.sim.note(format_args!("{FAULT_NOTE} {number}: {name}"));
                inject(dice).await;
            }
            None => {
                let mishap = self.mishaps[kind];
                self.sim.note(format_args!("{FAULT_NOTE} {number}: {mishap:?}"));
                mishap.strike(self.sim, dice, length).await;
            }
        }
    }

    async fn keep_reviving(&self) -> std::convert::Infallible {
        loop {
            sleep(REVIVAL_INTERVAL).await;
            let _tried_again_next_time =
                join_all(self.sim.clusters().iter().map(|c| c.revive())).await;
        }
    }
}
