//! The faults of a run: the test cluster's own kinds, and those that are aimed at trees.

use std::time::Duration;

use futures::future::join_all;
use grainery_runtime::GrainId;
use grainery_sim::{Chaos, Dice, Mishap};
use tokio::time::{sleep, timeout};

use crate::{
    evidence::{Cue, Fact, Place},
    scenario::SITE_NAMES,
    world::World,
};

/// The most that [`Mishap::Skew`] sets a clock off by.
const MOST_SKEW: Duration = Duration::from_secs(10);

const MISHAPS: [Mishap; 22] = {
    use Mishap::*;
    [
        Kill,
        Stop,
        AddSilo,
        Pause,
        PowerCut,
        Skew,
        Partition,
        Hold,
        Delay,
        Lose,
        Duplicate,
        Reorder,
        FailWrites,
        LoseReplies,
        FailReads,
        SlowDisk,
        FullDisk,
        StallDisk,
        DisconnectDisk,
        Deactivate,
        Move,
        HoldGrain,
    ]
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Blow {
    /// A site is cut off from the others, so that it falls off their logs.
    Outage,
    /// A site comes back with an empty disk.
    LoseDisk,
    /// A site comes back with its disk as it was a while ago: it lied about syncing, or an older
    /// copy was put back.
    Rewind,
    /// An operator re-seeds a site, and perhaps its source from it too.
    Reseed,
    /// Something strikes at the very moment of a checkpoint, an export, a drain or a merge.
    Ambush,
    /// A grain gets a second activation.
    Fork,
}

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
        let mishaps = MISHAPS.into_iter().filter(|_| dice.chance(share)).collect();
        let blows = [
            (Outage, 0.6),
            (Outage, 0.3),
            (LoseDisk, 0.2),
            (Rewind, 0.2),
            (Reseed, 0.7),
            (Reseed, 0.4),
            (Ambush, 0.6),
            (Ambush, 0.4),
            (Fork, 0.1),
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
        self.blows.iter().any(|blow| matches!(blow, Blow::LoseDisk | Blow::Rewind))
    }
}

pub(crate) fn chaos(world: &World) -> Chaos<'_> {
    let Plan { count, mishaps, blows } = &world.scenario.faults;
    let chaos = world.sim.chaos().faults(*count).over(world.scenario.span).only(mishaps.clone());
    blows.iter().fold(chaos, |chaos, &blow| {
        chaos
            .fault(format!("{blow:?}"), async move |dice: &mut Dice| blow.strike(world, dice).await)
    })
}

impl Blow {
    /// Other faults can make any step fail, which is their right.
    async fn strike(self, world: &World, dice: &mut Dice) {
        let site = dice.range(world.sites());
        let (cluster, platter) = (&world.clusters[site], &world.platters[site]);
        let length = world.scenario.span.mul_f64(dice.range(0.0..0.5));
        match self {
            Self::Outage => {
                let others = world.sites().filter(|other| *other != site);
                let routes: Vec<_> = others
                    .map(|other| world.sim.between(cluster, &world.clusters[other]))
                    .collect();
                routes.iter().for_each(|route| _ = route.partition());
                sleep(length).await;
                routes.iter().for_each(|route| _ = route.heal());
            }
            Self::LoseDisk | Self::Rewind => {
                if dice.chance(0.5) {
                    _ = timeout(length, platter.wait_for(*dice.pick(&Cue::ALL))).await;
                }
                let image = (self == Self::Rewind).then(|| platter.image());
                sleep(length.mul_f64(dice.range(0.0..1.0_f64).powi(2))).await;
                cluster.power_cut();
                platter.put_back(image.unwrap_or_default()).await;
                _ = cluster.restart_all().await;
            }
            Self::Reseed => {
                let source = (site + dice.range(1..world.clusters.len())) % world.clusters.len();
                let pairs = [(site, source), (source, site)];
                let reseeds = pairs[..dice.range(1..=2)].iter().map(async |&(site, source)| {
                    let door = world.door(Place { site, tree: 0 });
                    door.replicator()?.force_reseed(&door.plan().name, SITE_NAMES[source]).await
                });
                join_all(reseeds).await;
            }
            Self::Ambush => {
                if timeout(length, platter.wait_for(*dice.pick(&Cue::ALL))).await.is_ok() {
                    sleep(dice.millis(0..4)).await;
                    ambush(world, site, dice).await;
                }
            }
            Self::Fork => {
                let began = world.evidence.now();
                if let (Some(grain), silos @ [_, ..]) =
                    (victim(world, site, dice), &cluster.silos()[..])
                {
                    _ = cluster.duplicate(grain, *dice.pick(silos)).await;
                    sleep(length).await;
                    cluster.deactivate_all().await;
                    for place in world.places().filter(|place| place.site == site) {
                        world.evidence.saw_since(began, place, Fact::Forked);
                    }
                }
            }
        }
    }
}

async fn ambush(world: &World, site: usize, dice: &mut Dice) -> Option<()> {
    let cluster = &world.clusters[site];
    let grain = victim(world, site, dice)?;
    let silo = cluster.silo_of(grain.clone())?;
    match dice.range(0..7) {
        0 => cluster.restart(silo).await.ok()?,
        1 => cluster.restart_all().await.ok()?,
        2 => cluster.deactivate(grain).await.ok()?,
        3 => _ = cluster.disk().fail_next_write(),
        4 => _ = cluster.disk().lose_next_reply(),
        5 => {
            cluster.pause(silo);
            sleep(dice.millis(10..8_000)).await;
            cluster.resume(silo);
        }
        _ => {
            let tree = world.door(Place { site, tree: 0 }).tree;
            tree.checkpoint().await.ok()?;
        }
    }
    Some(())
}

/// An active grain that has state of its own: most often a tree's log.
fn victim(world: &World, site: usize, dice: &mut Dice) -> Option<GrainId> {
    let kind = *dice.pick(&[
        "tree.wal",
        "tree.wal",
        "bootstrap-coordinator",
        "tree.registry",
        "hwm-store",
    ]);
    world.clusters[site].active().into_iter().find(|grain| grain.kind == kind)
}
