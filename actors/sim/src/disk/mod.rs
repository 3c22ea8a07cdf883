//! A cluster's simulated storage: real providers, behind delays and faults.

mod backup;
mod faults;
mod mount;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use grainery_runtime::storage::{MEMBERSHIP_KEY, Memory, Sled, Storage, StorageError};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::Notify;

use self::faults::Rule;
pub use self::{backup::Backup, faults::Disk};
pub(crate) use self::{
    faults::Defect,
    mount::{Mount, announce_writer},
};
use crate::{Dice, Hosts, Sim, trace::Recorder};

/// The providers of one cluster, and the faults that they share.
pub(crate) struct Drive {
    recorder: Arc<Recorder>,
    cluster: Hosts,
    /// The default provider comes first.
    providers: Vec<Arc<dyn Storage>>,
    state: Mutex<State>,
    mended: Notify,
    operations: AtomicUsize,
    /// Keeps silos from starting while the rows are being put back.
    mounting: tokio::sync::Mutex<()>,
    /// Declared after the providers, so that they close before their files go.
    _directories: Vec<TempDir>,
}

struct State {
    dice: Dice,
    rules: Vec<Rule>,
    added: u64,
    /// The rows as they were when the disk began to lie about syncing.
    synced: Option<Backup>,
    /// What a power cut or a swap of the disk has left, until it is put in place.
    remains: Option<Backup>,
}

impl Drive {
    /// Where a provider is `None`, opens sled on real time and memory otherwise.
    pub(crate) fn open(
        sim: &Sim,
        cluster: Hosts,
        wanted: Vec<Option<Arc<dyn Storage>>>,
    ) -> Result<Arc<Self>, StorageError> {
        let (mut providers, mut directories) = (Vec::new(), Vec::new());
        for provider in wanted {
            providers.push(match provider {
                Some(provider) => provider,
                None if sim.is_real_time() => {
                    let directory = TempDir::new().map_err(StorageError::unavailable)?;
                    let sled = Sled::open(directory.path())?;
                    directories.push(directory);
                    Arc::new(sled) as Arc<dyn Storage>
                }
                None => Arc::new(Memory::default()),
            });
        }
        let state =
            State { dice: sim.dice(), rules: Vec::new(), added: 0, synced: None, remains: None };
        Ok(Arc::new(Self {
            recorder: sim.recorder().clone(),
            cluster,
            providers,
            state: state.into(),
            mended: Notify::new(),
            operations: AtomicUsize::new(0),
            mounting: tokio::sync::Mutex::default(),
            _directories: directories,
        }))
    }

    pub(crate) fn provider(&self, index: usize) -> Arc<dyn Storage> {
        self.providers[index].clone()
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.operations.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.state.lock().rules.iter().any(|rule| matches!(rule.defect, Defect::Stall))
    }
}

/// The membership table stands for the cluster itself, so most faults leave it alone.
fn is_membership(key: &[u8]) -> bool {
    key.starts_with(MEMBERSHIP_KEY)
}
