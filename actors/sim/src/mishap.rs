//! The kinds of fault that chaos picks from, and how each strikes and ends.

use std::time::Duration;

use grainery_runtime::{GrainId, observe::Point};
use tokio::time::sleep;

use crate::{Cluster, Dice, Hosts, Route, SiloId, Sim, disk::Defect, net::Effect};

/// A kind of fault. Each ends by itself, and none may lose an acknowledged write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mishap {
    /// A silo is killed, and later restarted.
    Kill,
    /// A silo is stopped gracefully, and later restarted.
    Stop,
    /// A silo joins, and later leaves.
    AddSilo,
    /// A silo is paused.
    Pause,
    /// All silos of a cluster are killed at once, and later restarted.
    PowerCut,
    /// A silo's wall clock is off by up to ten seconds.
    Skew,
    /// Silos or clusters are partitioned, one way or both.
    Partition,
    /// Messages are held, and then arrive all at once.
    Hold,
    /// Messages take up to two seconds longer.
    Delay,
    /// Some messages are lost.
    Lose,
    /// Some messages arrive twice.
    Duplicate,
    /// Some messages are overtaken.
    Reorder,
    /// Some writes fail, and store nothing.
    FailWrites,
    /// Some writes are stored, but reported as failed.
    LoseReplies,
    /// Some reads fail.
    FailReads,
    /// Writes take up to a second longer.
    SlowDisk,
    /// The disk is full.
    FullDisk,
    /// Writes wait for their sync.
    StallDisk,
    /// Storage is out of reach, the membership table included.
    DisconnectDisk,
    /// One grain is deactivated, or all of a cluster's.
    Deactivate,
    /// A grain is moved to another silo.
    Move,
    /// A grain is held at a point in its life.
    HoldGrain,
    /// A grain gets a second activation. That one can serve stale reads, so chaos picks this
    /// only when asked [`with`](crate::Chaos::with) it.
    DuplicateGrain,
}

impl Mishap {
    /// The kinds that chaos picks from unless it is told otherwise.
    pub const USUAL: &[Self] = &[
        Self::Kill,
        Self::Stop,
        Self::AddSilo,
        Self::Pause,
        Self::PowerCut,
        Self::Skew,
        Self::Partition,
        Self::Hold,
        Self::Delay,
        Self::Lose,
        Self::Duplicate,
        Self::Reorder,
        Self::FailWrites,
        Self::LoseReplies,
        Self::FailReads,
        Self::SlowDisk,
        Self::FullDisk,
        Self::StallDisk,
        Self::DisconnectDisk,
        Self::Deactivate,
        Self::Move,
        Self::HoldGrain,
    ];

    /// Injects the fault, and ends it after `length`. Where there is nothing to strike, such as no
    /// running silo, it does nothing. Other faults can make its steps fail, which is their right.
    pub(crate) async fn strike(self, sim: &Sim, mut dice: Dice, length: Duration) -> Option<()> {
        let cluster = &any(&mut dice, sim.clusters())?;
        let silo = any(&mut dice, cluster.silos())?;
        let chance = dice.range(0.05..0.6);
        let route = route_near(sim, cluster, silo, &mut dice);
        let disk = if dice.chance(0.5) { cluster.disk() } else { cluster.disk().of_silo(silo) };
        match self {
            Self::Kill => {
                cluster.kill(silo);
                restart_after(length, cluster, silo).await?;
            }
            Self::Stop => {
                cluster.stop(silo).await;
                restart_after(length, cluster, silo).await?;
            }
            Self::AddSilo => {
                let added = cluster.add_silo().await.ok()?;
                sleep(length).await;
                cluster.stop(added).await;
            }
            Self::Pause => {
                cluster.pause(silo);
                sleep(length).await;
                cluster.resume(silo);
            }
            Self::PowerCut => {
                cluster.power_cut();
                sleep(length).await;
                cluster.start_all().await.ok()?;
            }
            Self::Skew => {
                let set = *dice.pick(&[Cluster::set_clock_ahead, Cluster::set_clock_behind]);
                set(cluster, silo, dice.millis(1..10_000));
                sleep(length).await;
                cluster.set_clock_right(silo);
            }
            Self::Partition => route.suffer(Effect::Partition, length).await,
            Self::Hold => route.suffer(Effect::Hold, length).await,
            Self::Delay => route.suffer(Effect::Delay(dice.millis(10..2_000)), length).await,
            Self::Lose => route.suffer(Effect::Lose(chance), length).await,
            Self::Duplicate => route.suffer(Effect::Duplicate(chance), length).await,
            Self::Reorder => route.suffer(Effect::Reorder(chance), length).await,
            Self::FailWrites => disk.suffer(Defect::FailWrites(chance), length).await,
            Self::LoseReplies => disk.suffer(Defect::LoseReplies(chance), length).await,
            Self::FailReads => disk.suffer(Defect::FailReads(chance), length).await,
            Self::SlowDisk => disk.suffer(Defect::Slow(dice.millis(10..1_000)), length).await,
            Self::FullDisk => disk.suffer(Defect::Full, length).await,
            Self::StallDisk => disk.suffer(Defect::Stall, length).await,
            Self::DisconnectDisk => disk.suffer(Defect::Disconnect, length).await,
            Self::Deactivate if dice.chance(0.5) => cluster.deactivate_all().await,
            Self::Deactivate => cluster.deactivate(any_grain(&mut dice, cluster)?).await.ok()?,
            Self::Move => cluster.move_to(any_grain(&mut dice, cluster)?, silo).await.ok()?,
            Self::HoldGrain => {
                let points =
                    [Point::Activating, Point::BeforeWrite, Point::AfterWrite, Point::Deactivating];
                let _held = cluster.hold(any_grain(&mut dice, cluster)?, *dice.pick(&points));
                sleep(length).await;
            }
            Self::DuplicateGrain => {
                cluster.duplicate(any_grain(&mut dice, cluster)?, silo).await.ok()?;
            }
        }
        Some(())
    }
}

async fn restart_after(length: Duration, cluster: &Cluster, silo: SiloId) -> Option<()> {
    sleep(length).await;
    match cluster.running(silo) {
        Some(_) => Some(()),
        None => cluster.restart(silo).await.ok(),
    }
}

/// Picks a way that leads to another cluster, to one host of this one, or to everywhere.
fn route_near(sim: &Sim, cluster: &Cluster, silo: SiloId, dice: &mut Dice) -> Route {
    let mut others = sim.clusters();
    others.retain(|other| other.name() != cluster.name());
    let mut neighbours = cluster.silos();
    neighbours.retain(|other| *other != silo);
    neighbours.push(cluster.client_id());
    let (near, far): (Hosts, Hosts) = match (dice.range(0..6), any(dice, others)) {
        (0..3, Some(other)) => (cluster.into(), (&other).into()),
        (0 | 3, _) => (silo.into(), Hosts::EVERYONE),
        (1 | 4, _) => (silo.into(), (*dice.pick(&neighbours)).into()),
        _ => (cluster.into(), cluster.into()),
    };
    match dice.range(0..4) {
        0 => sim.one_way(near, far),
        1 => sim.one_way(far, near),
        _ => sim.between(near, far),
    }
}

fn any_grain(dice: &mut Dice, cluster: &Cluster) -> Option<GrainId> {
    any(dice, cluster.active())
}

/// Draws once however many items there are, so that later draws do not depend on other faults.
fn any<T>(dice: &mut Dice, items: Vec<T>) -> Option<T> {
    let index = (dice.range(0.0..1.0) * items.len() as f64) as usize;
    items.into_iter().nth(index)
}
