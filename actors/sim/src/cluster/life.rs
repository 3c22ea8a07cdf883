//! One run of a silo or client, as the runtime sees the simulator: its clock and its observer.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use grainery_runtime::{
    Clock, GrainId,
    observe::{Event, Observer, Point},
};
use parking_lot::Mutex;

use super::grains::Grains;
use crate::{SiloId, Sim, What, disk::announce_writer};

pub(crate) struct Life {
    pub(crate) silo: SiloId,
    sim: Sim,
    grains: Arc<Grains>,
    skew: Mutex<Skew>,
    over: AtomicBool,
}

/// How far a silo's wall clock is from the truth.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Skew {
    pub(super) ahead: Duration,
    pub(super) behind: Duration,
}

impl Life {
    pub(super) fn new(sim: Sim, silo: SiloId, grains: Arc<Grains>, skew: Skew) -> Arc<Self> {
        Arc::new(Self { silo, sim, grains, skew: skew.into(), over: AtomicBool::new(false) })
    }

    /// Fences this run off from storage and the trace.
    pub(super) fn end(&self) {
        self.over.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_over(&self) -> bool {
        self.over.load(Ordering::SeqCst)
    }

    pub(super) fn set_skew(&self, skew: Skew) {
        *self.skew.lock() = skew;
    }
}

impl Clock for Life {
    fn now(&self) -> SystemTime {
        let Skew { ahead, behind } = *self.skew.lock();
        self.sim.now() + ahead - behind
    }
}

#[async_trait]
impl Observer for Life {
    fn event(&self, event: Event) {
        if self.is_over() {
            return;
        }
        match &event {
            Event::Activated { grain } => self.grains.count_activation(grain),
            // A write that was fenced never reached the disk to claim its announcement.
            Event::Wrote { .. } => announce_writer(None),
            _ => {}
        }
        self.sim.record(self.silo, What::Runtime(event));
    }

    async fn checkpoint(&self, grain: &GrainId, point: Point) {
        if let Some(released) = self.grains.arrive(self.silo, grain, point) {
            self.sim.record(self.silo, What::Fault(format!("{grain} is held at {point:?}")));
            released.await;
            self.sim.record(self.silo, What::Mended(format!("{grain} is released")));
        }
        if point == Point::BeforeWrite {
            announce_writer(Some(grain.clone()));
        }
    }
}
