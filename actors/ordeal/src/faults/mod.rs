//! The faults of a run: the test cluster's own kinds, and those that are aimed at trees.

mod blows;

use std::time::Duration;

use grainery_sim::{Chaos, Dice, Mishap};

use self::blows::{Blow, Target};
use crate::{workload::Workload, world::World};

/// The most that [`Mishap::Skew`] sets a clock off by.
const MOST_SKEW: Duration = Duration::from_secs(10);

/// Which faults a seed may have. Leaving most kinds out lets the rest strike often enough to meet.
#[derive(Debug)]
pub(crate) struct Plan {
    count: usize,
    mishaps: Vec<Mishap>,
    blows: Vec<Blow>,
}

impl Plan {
    pub fn new(dice: &mut Dice, size: usize) -> Self {
        use Blow::*;
        let share = *dice.pick(&[0.1, 0.2, 0.4]);
        let mishaps = Mishap::USUAL.iter().copied().filter(|_| dice.chance(share)).collect();
        let blows = [
            (Outage, 0.6),
            (Outage, 0.3),
            (LoseDisk, 0.2),
            (Rewind, 0.2),
            (ForgetCommit, 0.1),
            (Reseed, 0.7),
            (Reseed, 0.4),
            (Ambush, 0.6),
            (Ambush, 0.4),
            (Fork, 0.15),
            (Maroon, 0.1),
            (Jam, 0.1),
        ];
        let blows = blows.into_iter().filter(|blow| dice.chance(blow.1)).map(|blow| blow.0);
        Self { blows: blows.collect(), mishaps, count: dice.range(2..=6) * size }
    }

    /// How far off a silo's clock can be.
    pub fn skew(&self) -> Duration {
        if self.mishaps.contains(&Mishap::Skew) { MOST_SKEW } else { Duration::ZERO }
    }

    pub fn forks(&self) -> bool {
        self.blows.contains(&Blow::Fork)
    }

    pub fn loses_disks(&self) -> bool {
        use Blow::*;
        self.blows.iter().any(|blow| matches!(blow, LoseDisk | Rewind | ForgetCommit))
    }
}

pub(crate) fn chaos<'a>(world: &'a World, workload: &'a Workload<'a>) -> Chaos<'a> {
    let Plan { count, mishaps, blows } = &world.scenario.faults;
    let chaos = world.sim.chaos().faults(*count).over(world.scenario.span).only(mishaps.clone());
    blows.iter().fold(chaos, |chaos, &blow| {
        chaos.fault(format!("{blow:?}"), async move |dice: &mut Dice| {
            Target::any(world, workload, dice).suffer(blow, dice).await;
        })
    })
}
