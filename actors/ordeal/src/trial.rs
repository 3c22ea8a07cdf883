//! One seed, from its scenario to its verdict.

use std::{cell::RefCell, collections::BTreeMap, fmt::Write, sync::Arc, time::SystemTime};

use grainery_sim::{self as sim, Failure, Run, Seed, Sim, What};
use grainery_tree::model::Millis;
use parking_lot::Mutex;

use crate::{
    Coverage, aftermath,
    check::{self, Verdict, activations::Activations},
    evidence::{Evidence, Sighting},
    faults,
    scenario::Scenario,
    workload::Workload,
    world::World,
};

/// A finished run of one seed.
#[derive(Debug)]
pub struct Trial {
    run: Run,
    notes: Notes,
}

/// What a run leaves besides its trace, even if it is cut short by a panic.
#[derive(Debug, Default)]
struct Notes {
    began: Option<(SystemTime, Arc<Scenario>)>,
    sightings: Vec<Sighting>,
    coverage: Coverage,
}

impl Trial {
    /// Runs a seed on this thread.
    ///
    /// # Panics
    /// If called from within a tokio runtime.
    pub fn run(seed: impl Into<Seed>) -> Self {
        let (notes, kept) = (RefCell::default(), RefCell::default());
        let run = sim::run(seed, async |sim| ordeal(sim, &notes, &kept).await.map_err(Words));
        let mut notes: Notes = notes.into_inner();
        if let Some(evidence) = kept.into_inner() {
            notes.sightings.extend(evidence.take().0);
        }
        Self { run, notes }
    }

    /// Runs a failed seed again with ever fewer faults, for as long as it still fails.
    pub fn shrink(self) -> Self {
        let again =
            async |sim| ordeal(sim, &RefCell::default(), &RefCell::default()).await.map_err(Words);
        Self::run(sim::shrink(self.run, again).seed)
    }

    /// What replays it.
    pub fn seed(&self) -> &Seed {
        &self.run.seed
    }

    /// The hash of its trace, which every run of the seed on this build has.
    pub fn hash(&self) -> u64 {
        self.run.hash()
    }

    /// The property that did not hold and how, or what panicked.
    pub fn failure(&self) -> Option<String> {
        self.run.outcome.as_ref().err().map(|failure| match failure {
            Failure::Error(violation) => violation.clone(),
            other => other.to_string(),
        })
    }

    /// The rare paths that it reached.
    pub fn coverage(&self) -> &Coverage {
        &self.notes.coverage
    }

    /// The faults that chaos injected, one to a line.
    pub fn faults(&self) -> String {
        let notes = self.run.trace.entries().filter_map(|entry| match &entry.what {
            What::Note(text) if text.starts_with("chaos") => {
                Some(format!("  {text}, at {:.3}s\n", entry.at.as_secs_f64()))
            }
            _ => None,
        });
        notes.collect()
    }

    /// The scenario, and then the trace with the checkers' evidence among its lines.
    pub fn story(&self) -> String {
        let Some((epoch, scenario)) = &self.notes.began else { return String::new() };
        let mut story = format!("{scenario:?}\n");
        let mut sightings = self.notes.sightings.iter().peekable();
        let mut tell_until = |story: &mut String, time| {
            while let Some(sighting) = sightings.next_if(|sighting| sighting.ended.time < time) {
                let at = (sighting.ended.time.0 - Millis::from(*epoch).0) as f64 / 1e3;
                _ = writeln!(story, "{at:9.3}s  seen {sighting}: {:?}", sighting.fact);
            }
        };
        let lines = self.run.trace.tail(usize::MAX);
        for (entry, line) in self.run.trace.entries().zip(lines.lines()) {
            tell_until(&mut story, (*epoch + entry.at).into());
            _ = writeln!(story, "{line}");
        }
        tell_until(&mut story, Millis::NEVER);
        story
    }
}

/// The test cluster reports an error by its debug text.
struct Words(String);

impl std::fmt::Debug for Words {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

async fn ordeal(sim: Sim, notes: &RefCell<Notes>, kept: &RefCell<Option<Evidence>>) -> Verdict {
    let mut dice = sim.dice();
    let (scenario, evidence) = (Arc::new(Scenario::new(&mut dice)), Evidence::new(sim.now()));
    notes.borrow_mut().began = Some((sim.now(), scenario.clone()));
    kept.replace(Some(evidence.clone()));
    let world =
        World::start(sim, scenario, evidence).await.map_err(|error| format!("[start] {error}"))?;
    let watch = watch(&world);

    let workload =
        Workload::prepare(&world, &mut dice).await.map_err(|error| format!("[start] {error}"))?;
    let recovery = faults::chaos(&world, &workload).during(workload.run(&mut dice)).await;
    let ending = match recovery {
        Ok(()) => aftermath::demand_health(&world, &workload, &mut dice).await,
        Err(error) => Err(format!("[recovery] {error}")),
    };

    let Notes { sightings, coverage, .. } = &mut *notes.borrow_mut();
    let watch = watch.lock();
    (*sightings, *coverage) = world.evidence.take();
    coverage.include(&watch.coverage);
    // A broken promise is the likely cause of a failure to converge, so it is reported first.
    watch.verdict.clone()?;
    check::judge(&world.scenario, sightings, coverage)?;
    ending
}

struct Watch {
    coverage: Coverage,
    verdict: Verdict,
}

/// Follows the trace as it is made, since a long run does not keep all of it.
fn watch(world: &World) -> Arc<Mutex<Watch>> {
    let watch = Arc::new(Mutex::new(Watch { coverage: Coverage::default(), verdict: Ok(()) }));
    let are_forced = world.scenario.faults.forks();
    // A site's client comes just before its silos.
    let sites =
        world.clusters.iter().map(|cluster| (cluster.client_id(), Activations::new(are_forced)));
    let (mut sites, shared): (BTreeMap<_, _>, _) = (sites.collect(), watch.clone());
    world.sim.watch(move |entry| {
        let mut watch = shared.lock();
        watch.coverage.follow(entry);
        let site = entry.host.and_then(|host| sites.range_mut(..=host).next_back());
        if let Some((_, activations)) = site
            && let Err(how) = activations.follow(entry)
            && watch.verdict.is_ok()
        {
            watch.verdict = Err(format!("[one activation writes] {how}, at {:?}", entry.at));
        }
    });
    watch
}
