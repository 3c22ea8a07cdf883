//! Driving silos: starting, stopping, killing and pausing them.

use std::{sync::Arc, time::Duration};

use futures::future::{AbortHandle, Abortable, join_all};
use grainery_runtime::{Ending, Error, Fault, Result, SiloBuilder, transport::NodeId};
use rand::Rng;
use tokio::time::{Instant, sleep};

use super::{Cluster, Intent, Life, Machine, Node, Skew};
use crate::{Hosts, Links, SiloId, What, disk::Mount, net::Socket};

/// How long a start waits for the other silos to hear of it, should a fault keep the
/// news from them.
const NEWS_LIMIT: Duration = Duration::from_secs(4);

impl Cluster {
    /// Starts one more silo.
    pub async fn add_silo(&self) -> Result<SiloId> {
        let silo = self.add_machine();
        self.start_together(vec![silo]).await?;
        Ok(silo)
    }

    /// Stops a silo gracefully: its grains' hooks run, and no call fails. It stays stopped until
    /// it is restarted by name.
    pub async fn stop(&self, silo: SiloId) {
        self.machine(silo).intent = Intent::Retire;
        let Some(running) = self.running(silo) else {
            self.end(silo);
            return;
        };
        self.resume(silo);
        self.record(silo, What::Fault("is asked to stop".to_owned()));
        running.stop().await;
        if running.ending() == Some(Ending::Stopped) {
            self.record(silo, What::Ended("stopped"));
        }
    }

    /// Kills a silo: no hook runs, and from this moment it reaches neither storage nor network.
    pub fn kill(&self, silo: SiloId) {
        if self.end(silo) {
            self.machine(silo).intent = Intent::Die;
            self.record(silo, What::Ended("killed"));
        }
    }

    /// Starts a silo again at the same address, killing it first if it is running.
    pub async fn restart(&self, silo: SiloId) -> Result<()> {
        self.start_together(vec![silo]).await
    }

    /// Freezes a silo, as a long garbage collection or a suspended machine would.
    pub fn pause(&self, silo: SiloId) {
        if let Some(running) = self.running(silo) {
            self.machine(silo).paused = true;
            self.record(silo, What::Fault("paused".to_owned()));
            running.pause();
        }
    }

    /// Lets a paused silo carry on. If it was declared dead meanwhile, it soon ends itself.
    pub fn resume(&self, silo: SiloId) {
        let was_paused = std::mem::take(&mut self.machine(silo).paused);
        if let Some(running) = self.running(silo).filter(|_| was_paused) {
            self.record(silo, What::Mended("resumed".to_owned()));
            running.resume();
        }
    }

    /// Cuts a silo off from every other host, though not from storage.
    pub fn isolate(&self, silo: SiloId) {
        self.0.sim.partition(silo, Hosts::EVERYONE);
    }

    /// Sets a silo's wall clock ahead of the true time. Its timers keep their pace.
    pub fn set_clock_ahead(&self, silo: SiloId, ahead: Duration) {
        self.skew(silo, Skew { ahead, ..Skew::default() }, format!("clock is {ahead:?} ahead"));
    }

    /// Sets a silo's wall clock behind the true time. Its timers keep their pace.
    pub fn set_clock_behind(&self, silo: SiloId, behind: Duration) {
        self.skew(silo, Skew { behind, ..Skew::default() }, format!("clock is {behind:?} behind"));
    }

    /// Stops every silo gracefully.
    pub async fn stop_all(&self) {
        join_all(self.silos().into_iter().map(|silo| self.stop(silo))).await;
    }

    /// Kills every silo at once, and loses every write that was not yet synced.
    pub fn power_cut(&self) {
        self.silos_where(|_| true).into_iter().for_each(|silo| self.kill(silo));
        self.0.drive.cut_power();
    }

    /// Cuts the power, and starts every silo again on the same storage, stopped ones too.
    pub async fn restart_all(&self) -> Result<()> {
        self.power_cut();
        self.start_together(self.silos_where(|_| true)).await
    }

    pub(super) async fn boot(&self, silos: usize) -> Result<()> {
        let silos: Vec<_> = (0..silos).map(|_| self.add_machine()).collect();
        // Silos that join at once conflict and retry, which is worth testing but slower.
        let at_once = self.0.dice.lock().chance(0.25);
        if at_once {
            self.start_together(silos).await?;
        } else {
            for silo in &silos {
                self.start(*silo).await?;
            }
            self.spread_news(silos).await;
        }
        self.start(self.client_id()).await
    }

    /// Starts the silos that are down, except those that were stopped.
    pub(crate) async fn start_all(&self) -> Result<()> {
        self.start_down(|machine| machine.intent != Intent::Retire).await
    }

    pub(crate) fn set_clock_right(&self, silo: SiloId) {
        if self.machine(silo).skew != Skew::default() {
            self.skew(silo, Skew::default(), "clock is right".to_owned());
        }
    }

    /// The members as each silo that is awake sees them.
    pub(super) fn views(&self) -> impl Iterator<Item = Vec<NodeId>> {
        let awake = self.silos_where(|machine| !machine.paused);
        awake.into_iter().filter_map(|host| Some(self.running(host)?.members()))
    }

    pub(super) async fn start_down(&self, wanted: impl Fn(&Machine) -> bool) -> Result<()> {
        let down = self.hosts_where(|machine| wanted(machine) && machine.running().is_none());
        self.start_together(down).await
    }

    async fn start_together(&self, hosts: Vec<SiloId>) -> Result<()> {
        let starts = join_all(hosts.iter().map(|host| self.start(*host))).await;
        starts.into_iter().collect::<Result<()>>()?;
        self.spread_news(hosts).await;
        Ok(())
    }

    /// Waits until every silo knows of these, which have just started.
    async fn spread_news(&self, hosts: Vec<SiloId>) {
        let silos = hosts.into_iter().filter(|host| !host.is_client());
        let started: Vec<_> = silos.filter_map(|silo| Some(self.running(silo)?.id())).collect();
        let (limit, mut pause) = (Instant::now() + NEWS_LIMIT, Duration::from_millis(1));
        let is_known = || self.views().all(|view| started.iter().all(|id| view.contains(id)));
        while !is_known() && Instant::now() < limit {
            sleep(pause).await;
            pause *= 2;
        }
    }

    async fn start(&self, host: SiloId) -> Result<()> {
        self.kill(host);
        let (abort, aborted) = AbortHandle::new_pair();
        let life = {
            let mut machine = self.machine(host);
            let life = Life::new(self.0.sim.clone(), host, self.0.grains.clone(), machine.skew);
            (machine.life, machine.starting) = (Some(life.clone()), Some(abort));
            machine.intent = Intent::Run;
            life
        };
        let start = async {
            self.0.drive.spin_up().await?;
            let builder = self.assemble(&life).ok_or(Error::NotRun(Fault::Stopped))?;
            match host.is_client() {
                true => builder.connect().await.map_err(Error::failed),
                false => builder.start().await.map_err(Error::failed),
            }
        };
        let started = Abortable::new(start, aborted).await.ok().filter(|_| !life.is_over());
        let started =
            started.ok_or_else(|| Error::failed(format!("{host} was killed as it started")))?;
        self.machine(host).starting = None;
        let _previous = self.machine(host).silo.replace(Arc::new(started?));
        self.record(host, What::Started);
        Ok(())
    }

    /// Plugs the simulator into the runtime's seams. Gives `None` once the run has ended.
    fn assemble(&self, life: &Arc<Life>) -> Option<SiloBuilder> {
        let blueprint = self.0.blueprint.lock().clone()?;
        let mut dice = self.0.dice.lock().fork();
        let links = Links::new(self.0.sim.clone(), life.silo, self.0.name.clone(), dice.fork());
        let node = Node { silo: life.silo, links };
        let mount = |index| {
            let drive = self.0.drive.clone();
            Arc::new(Mount { provider: drive.provider(index), drive, life: life.clone() })
        };
        let mut builder = blueprint.silo.clone().service(node.links());
        for setup in &blueprint.setups {
            builder = setup(builder, &node);
        }
        for (index, name) in blueprint.named_storage.iter().enumerate() {
            builder = builder.named_storage(name, mount(index + 1));
        }
        let socket = Arc::new(Socket { lan: self.0.lan.clone(), host: life.silo });
        let builder = builder.storage(mount(0)).transport(socket).seed(dice.next_u64());
        Some(builder.clock(life.clone()).observer(life.clone()))
    }

    /// Ends whatever runs on a host, and says whether anything did.
    pub(super) fn end(&self, host: SiloId) -> bool {
        let mut machine = self.machine(host);
        let (running, starting) = (machine.running(), machine.starting.take());
        machine.paused = false;
        machine.life.iter().for_each(|life| life.end());
        drop(machine);
        starting.iter().for_each(AbortHandle::abort);
        running.iter().for_each(|silo| silo.kill());
        running.is_some() || starting.is_some()
    }

    fn add_machine(&self) -> SiloId {
        let mut machines = self.0.machines.lock();
        machines.push(Machine::default());
        self.id(machines.len() - 1)
    }

    fn skew(&self, silo: SiloId, skew: Skew, text: String) {
        let what = if skew == Skew::default() { What::Mended } else { What::Fault };
        self.record(silo, what(text));
        let mut machine = self.machine(silo);
        machine.skew = skew;
        machine.life.iter().for_each(|life| life.set_skew(skew));
    }
}
