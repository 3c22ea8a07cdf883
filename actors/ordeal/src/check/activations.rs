//! No two activations write as one grain. This checker follows the trace as it is made.

use std::collections::BTreeMap;

use grainery_runtime::{GrainId, observe::Event};
use grainery_sim::{Entry, SiloId, What};

use super::{Verdict, ensure};

pub(crate) struct Activations {
    /// Whether second activations are forced on purpose, so that only storage can stop them.
    are_forced: bool,
    activated: u64,
    /// The number of each grain's latest activation on each silo. Later ones have higher numbers.
    numbers: BTreeMap<GrainId, BTreeMap<SiloId, u64>>,
    /// The latest activation that has written each grain's state.
    writers: BTreeMap<GrainId, u64>,
    /// How many writes each activation has finished after a later one wrote.
    overtaken: BTreeMap<u64, u32>,
}

impl Activations {
    pub fn new(are_forced: bool) -> Self {
        let (numbers, writers, overtaken) = Default::default();
        Self { are_forced, activated: 0, numbers, writers, overtaken }
    }

    /// `entry` must be of this checker's site.
    pub fn follow(&mut self, entry: &Entry) -> Verdict {
        let Some(silo) = entry.host else { return Ok(()) };
        if matches!(entry.what, What::Ended(_) | What::Runtime(Event::Evicted)) {
            self.numbers.values_mut().for_each(|silos| _ = silos.remove(&silo));
        }
        let What::Runtime(event) = &entry.what else { return Ok(()) };
        match event {
            Event::Activated { grain } => {
                self.activated += 1;
                self.numbers.entry(grain.clone()).or_default().insert(silo, self.activated);
            }
            Event::Deactivated { grain, .. } => {
                self.numbers.get_mut(grain).and_then(|silos| silos.remove(&silo));
            }
            Event::TurnStarted { grain, method } if !self.are_forced => {
                let Some(silos) = self.numbers.get(grain) else { return Ok(()) };
                let is_latest =
                    silos.get(&silo).is_none_or(|own| silos.values().all(|other| other <= own));
                ensure!(
                    is_latest,
                    "{grain} ran {method} on {silo} after it was activated elsewhere"
                );
            }
            Event::Wrote { grain, keys, result: Ok(()) } => {
                let Some(&own) = self.numbers.get(grain).and_then(|silos| silos.get(&silo)) else {
                    return Ok(());
                };
                // Leaves and registries write rows that nobody else does, or only if they are absent.
                if grain.kind != "tree.wal" && !keys.iter().any(|key| key.starts_with("$s/")) {
                    return Ok(());
                }
                let latest = self.writers.entry(grain.clone()).or_default();
                *latest = own.max(*latest);
                // The first may have been made in time, and only its reply have been late.
                if own < *latest {
                    let late = self.overtaken.entry(own).or_default();
                    *late += 1;
                    ensure!(*late < 2, "{grain} went on writing on {silo} after its successor had");
                }
            }
            _ => {}
        }
        Ok(())
    }
}
