//! Bringing a cluster back to health after faults.

use std::time::Duration;

use grainery_runtime::{Error, Result};
use tokio::time::{Instant, sleep};

use super::{Cluster, Intent, Machine};

/// How long a cluster with no faults left may take to become whole.
const RECOVERY_LIMIT: Duration = Duration::from_secs(600);

impl Cluster {
    /// Starts the silos that are down though nobody asked for it: evicted, or failed to start.
    pub(crate) async fn revive(&self) -> Result<()> {
        self.start_down(|machine| machine.intent == Intent::Run && machine.starting.is_none()).await
    }

    /// Ends the faults of the disk, the clocks and paused silos.
    pub(crate) fn mend(&self) {
        self.disk().heal();
        for host in self.hosts_where(|_| true) {
            self.resume(host);
            self.set_clock_right(host);
        }
    }

    /// Restarts silos until the cluster has been whole for as long as a verdict can take.
    pub(crate) async fn regroup(&self) -> Result<()> {
        let (began, needed) = (Instant::now(), self.verdict_time());
        let (mut whole_since, mut restarted) = (began, Ok(()));
        while whole_since.elapsed() < needed {
            sleep(needed / 20).await;
            if self.is_whole() {
                continue;
            } else if began.elapsed() > RECOVERY_LIMIT {
                return restarted
                    .and(Err(Error::failed(format!("{} did not recover", self.name()))));
            }
            restarted = self.start_all().await;
            whole_since = Instant::now();
        }
        Ok(())
    }

    /// Whether no silo is down by accident, and every silo's view lists just the running ones.
    fn is_whole(&self) -> bool {
        let down =
            |machine: &Machine| machine.intent != Intent::Retire && machine.running().is_none();
        self.hosts_where(down).is_empty() && {
            let mut running: Vec<_> = self.all_running().iter().map(|(_, s)| s.id()).collect();
            running.sort();
            self.views().all(|mut view| {
                view.sort();
                // With no silo left, there is nobody to strike the dead from the table.
                view == running || running.is_empty()
            })
        }
    }

    /// The longest that a silo can go on after a fault has doomed it.
    fn verdict_time(&self) -> Duration {
        let mut time = Duration::ZERO;
        if let Some(blueprint) = self.0.blueprint.lock().clone() {
            let _copy = blueprint.silo.clone().options(|o| time = o.probe_timeout + o.lease);
        }
        time
    }
}
