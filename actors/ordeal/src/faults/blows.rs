//! Faults that are aimed at a site's trees. Some bring their own clients, to be there at the moment
//! that matters.

use std::time::Duration;

use futures::future::{join, join_all};
use grainery_runtime::GrainId;
use grainery_sim::{Cluster, Dice, SiloId};
use tokio::time::{sleep, timeout};

use crate::{
    evidence::{Cue, Fact, Image, Place, Platter},
    scenario::SITE_NAMES,
    workload::{Operation, Workload},
    world::World,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Blow {
    /// A site is cut off from the others, so that it falls off their logs.
    Outage,
    /// A site comes back with an empty disk.
    LoseDisk,
    /// A site comes back with its disk as it was a while ago: it lied about syncing, or an older
    /// copy was put back.
    Rewind,
    /// A disk goes back to before a commit that other sites have, and its site aborts instead.
    ForgetCommit,
    /// An operator re-seeds a site, and perhaps its source from it too.
    Reseed,
    /// Something strikes at the very moment of a checkpoint, an export, a drain or a merge.
    Ambush,
    /// A grain gets a second activation, and both are used.
    Fork,
    /// A silo loses its cluster and its storage until it has been replaced, and keeps its clients.
    Maroon,
    /// No page can be written, while the log goes on.
    Jam,
}

/// A site, and how long a blow to it lasts.
pub(super) struct Target<'a> {
    world: &'a World,
    workload: &'a Workload<'a>,
    site: usize,
    cluster: &'a Cluster,
    platter: &'a Platter,
    length: Duration,
}

impl<'a> Target<'a> {
    pub fn any(world: &'a World, workload: &'a Workload<'a>, dice: &mut Dice) -> Self {
        let site = dice.range(world.sites());
        let (cluster, platter) = (&world.clusters[site], &*world.platters[site]);
        let length = world.scenario.span.mul_f64(dice.range(0.0..0.5));
        Self { world, workload, site, cluster, platter, length }
    }

    /// Other faults can make any step fail, which is their right.
    pub async fn suffer(&self, blow: Blow, dice: &mut Dice) {
        match blow {
            Blow::Outage => self.cut_off_during(sleep(self.length)).await,
            Blow::LoseDisk | Blow::Rewind => {
                if dice.chance(0.5) {
                    self.wait_for(*dice.pick(&Cue::ALL)).await;
                }
                let image = (blow == Blow::Rewind).then(|| self.platter.image());
                sleep(self.length.mul_f64(dice.range(0.0..1.0_f64).powi(2))).await;
                self.restart_on(image.unwrap_or_default()).await;
            }
            Blow::ForgetCommit => _ = self.forget_a_commit(dice).await,
            Blow::Reseed => self.reseed(dice).await,
            Blow::Ambush => _ = self.ambush(dice).await,
            Blow::Fork => _ = self.fork(dice).await,
            Blow::Maroon => _ = self.maroon(dice).await,
            Blow::Jam => self.jam(dice).await,
        }
    }

    async fn forget_a_commit(&self, dice: &mut Dice) -> Option<()> {
        let photograph = async { self.wait_for(Cue::Logged).await.map(|()| self.platter.image()) };
        let (image, ()) = join(photograph, self.call(None, &[Operation::Transaction], dice)).await;
        let (image, scenario) = (image?, &self.world.scenario);
        sleep(scenario.round_trip * 3).await;
        self.cut_off_during(async {
            self.restart_on(image).await;
            self.call(None, &[Operation::Get], dice).await;
            sleep(scenario.trees[0].options.transaction_timeout + Duration::from_secs(2)).await;
        })
        .await;
        Some(())
    }

    async fn reseed(&self, dice: &mut Dice) {
        let (site, sites) = (self.site, self.world.clusters.len());
        let source = (site + dice.range(1..sites)) % sites;
        let pairs = [(site, source), (source, site)];
        let reseeds = pairs[..dice.range(1..=2)].iter().map(async |&(site, source)| {
            let door = self.world.door(Place { site, tree: 0 });
            door.replicator()?.force_reseed(&door.plan().name, SITE_NAMES[source]).await
        });
        join_all(reseeds).await;
    }

    async fn ambush(&self, dice: &mut Dice) -> Option<()> {
        self.wait_for(*dice.pick(&Cue::ALL)).await?;
        sleep(dice.millis(0..4)).await;
        let (cluster, (grain, silo)) = (self.cluster, self.victim(dice)?);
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
            _ => self.world.door(self.place()).tree.checkpoint().await.ok()?,
        }
        Some(())
    }

    async fn fork(&self, dice: &mut Dice) -> Option<()> {
        self.call(None, &[Operation::Write], dice).await;
        let (began, (grain, host)) = (self.world.evidence.now(), self.victim(dice)?);
        let rival = self.silo_besides(host, dice)?;
        _ = self.cluster.duplicate(grain, rival).await;
        for _ in 0..4 {
            self.call(Some(*dice.pick(&[host, rival])), &[Operation::Write], dice).await;
        }
        sleep(self.length).await;
        self.cluster.deactivate_all().await;
        for place in self.world.places().filter(|place| place.site == self.site) {
            self.world.evidence.saw_since(began, place, Fact::Forked);
        }
        Some(())
    }

    async fn maroon(&self, dice: &mut Dice) -> Option<()> {
        let (_, host) = self.victim(dice)?;
        let survivor = self.silo_besides(host, dice)?;
        let route = self.world.sim.between(host, self.cluster);
        route.partition();
        self.cluster.disk().of_silo(host).disconnect();
        let silo = &self.world.scenario.silo;
        let replaced = (silo.probe_interval + silo.probe_timeout) * silo.probe_misses + silo.lease;
        let clients = async {
            sleep(replaced).await;
            self.call(Some(survivor), &[Operation::Write], dice).await;
            self.call(Some(host), &[Operation::Get], dice).await;
        };
        let rescue = async {
            sleep(replaced + Duration::from_secs(1) + self.length).await;
            route.heal();
            self.cluster.disk().heal();
        };
        join(clients, rescue).await;
        Some(())
    }

    async fn jam(&self, dice: &mut Dice) {
        self.cluster.disk().under("tree/page/").fail_writes(1.0);
        let flood = [[Operation::Batch, Operation::Status]; 6];
        let clearing = async {
            sleep(self.length).await;
            self.cluster.disk().heal();
        };
        join(self.call(None, flood.as_flattened(), dice), clearing).await;
    }

    async fn cut_off_during(&self, meanwhile: impl Future<Output = ()>) {
        let others = self.world.sites().filter(|other| *other != self.site);
        let route = |other| self.world.sim.between(self.cluster, &self.world.clusters[other]);
        let routes: Vec<_> = others.map(route).collect();
        routes.iter().for_each(|route| _ = route.partition());
        meanwhile.await;
        routes.iter().for_each(|route| _ = route.heal());
    }

    async fn restart_on(&self, image: Image) {
        self.cluster.power_cut();
        self.platter.put_back(image).await;
        _ = self.cluster.restart_all().await;
    }

    async fn wait_for(&self, cue: Cue) -> Option<()> {
        timeout(self.length, self.platter.wait_for(cue)).await.ok()
    }

    /// Calls the first tree from a silo, or from the site's client.
    async fn call(&self, from: Option<SiloId>, operations: &[Operation], dice: &mut Dice) {
        for operation in operations {
            if from.is_none_or(|silo| self.cluster.silos().contains(&silo)) {
                let door = self.world.door_from(from, self.place());
                self.workload.perform(*operation, &door, dice).await;
            }
        }
    }

    fn place(&self) -> Place {
        Place { site: self.site, tree: 0 }
    }

    /// An active grain that has state of its own, most often a tree's log, and its silo.
    fn victim(&self, dice: &mut Dice) -> Option<(GrainId, SiloId)> {
        let kinds = ["tree.wal", "tree.wal", "bootstrap-coordinator", "tree.registry", "hwm-store"];
        let kind = *dice.pick(&kinds);
        let grain = self.cluster.active().into_iter().find(|grain| grain.kind == kind)?;
        Some((grain.clone(), self.cluster.silo_of(grain)?))
    }

    fn silo_besides(&self, silo: SiloId, dice: &mut Dice) -> Option<SiloId> {
        let mut others = self.cluster.silos();
        others.retain(|other| *other != silo);
        (!others.is_empty()).then(|| *dice.pick(&others))
    }
}
