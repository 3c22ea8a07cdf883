//! After the faults have ended, being stuck is a fault too.

use std::{cell::RefCell, time::Duration};

use futures::future::try_join_all;
use grainery_sim::Dice;
use grainery_tree::{KeyRange, TreeError};
use tokio::time::{Instant, sleep};

use crate::{
    check::{Verdict, ensure, limits},
    evidence::Place,
    workload::{LONGEST_TTL, Workload},
    world::World,
};

/// How long sites with no faults left may take to converge, and then to tidy their disks.
const DEADLINE: Duration = Duration::from_secs(180);

/// The sites must converge, take a new write each and converge again. What they then show goes
/// into the evidence, and so does what they show once it has had to come from their disks.
pub(crate) async fn demand_health(
    world: &World,
    workload: &Workload<'_>,
    dice: &mut Dice,
) -> Verdict {
    converge(world).await?;
    read_everything(world).await?;
    let writes = world.places().map(|place| {
        let dice = RefCell::new(dice.fork());
        available(place, async move || {
            let door = world.door(place);
            let intent = workload.filling(&door, &mut dice.borrow_mut());
            door.write(intent).await
        })
    });
    try_join_all(writes).await?;
    converge(world).await?;

    if world.scenario.audits_disks {
        world.sim.advance(LONGEST_TTL + world.scenario.faults.skew()).await;
        for place in world.places() {
            eventually("within limits", async || limits::audit(world, place).await).await?;
        }
    }
    dice.pick(&world.clusters).deactivate_all().await;
    read_everything(world).await?;
    for place in world.places().filter(|place| place.site > 0) {
        available(place, async || world.door(place).verify(0).await).await?;
    }
    Ok(())
}

async fn read_everything(world: &World) -> Verdict {
    let scan = async |place| world.door(place).scan(KeyRange::all(), Duration::ZERO).await;
    try_join_all(world.places().map(|place| available(place, async move || scan(place).await)))
        .await
        .map(drop)
}

/// A call that a fault has swallowed can hold others up until it times out, so this retries.
async fn available(place: Place, call: impl AsyncFn() -> Result<(), TreeError>) -> Verdict {
    let says = |error| format!("{place:?} says \"{error}\"");
    eventually("availability", async || call().await.map_err(says)).await
}

async fn converge(world: &World) -> Verdict {
    let replicated = world.scenario.trees.iter().enumerate().filter(|(_, tree)| tree.is_replicated);
    for (tree, _) in replicated {
        eventually("convergence", async || {
            let mut agreed = None;
            for site in world.sites() {
                let place = Place { site, tree };
                let status = world
                    .door(place)
                    .status()
                    .await
                    .map_err(|error| format!("{place:?} says {error}"))?;
                let status = status.ok_or_else(|| format!("{place:?} gives no status"))?;
                let agrees =
                    *agreed.get_or_insert(status.stats.vector.clone()) == status.stats.vector;
                ensure!(agrees && status.is_converged(), "{place:?} has {status:?}");
            }
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn eventually(property: &str, holds: impl AsyncFn() -> Verdict) -> Verdict {
    let (began, mut pause) = (Instant::now(), Duration::from_millis(250));
    while let Err(how) = holds().await {
        ensure!(
            began.elapsed() < DEADLINE,
            "[{property}] after {DEADLINE:?} without faults, {how}"
        );
        sleep(pause).await;
        pause += pause / 2;
    }
    Ok(())
}
