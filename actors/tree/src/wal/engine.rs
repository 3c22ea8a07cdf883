//! One activation's state, which its turns and its three tasks share under one lock.

use std::{collections::BTreeMap, sync::Arc};

use grainery::{Client, Context, Deferred, Fault, Promise, storage::ETag};
use grainery_model::{Ledger, Origin};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{
    Origins, Stats, Wal,
    chores::Chore,
    commit::{Flight, Group},
    fence::Fence,
    gate::Gate,
    log::Log,
    pins::Pins,
    share::Share,
    stored::{Checkpoint, Head, LogRow, Settings, State},
    view::View,
};
use crate::{
    Result, TreeError, TreeOptions, Trees,
    shelf::{Kind, Shelf},
    staging::Slot,
};

/// A reply that comes once something is durable.
pub(super) type Pending<T> = Deferred<T, TreeError>;

pub(super) struct Engine {
    pub ctx: Context<Wal>,
    pub trees: Trees,
    pub origins: Origins,
    pub options: TreeOptions,
    /// Its failures leave the activation alone. Only the committer writes as the grain.
    pub shelf: Shelf,
    /// Drawn at random. It marks the pages that are written for this activation.
    pub id: u64,
    pub core: Mutex<Core>,
    pub wake_committer: Notify,
    pub wake_folder: Notify,
    pub wake_watcher: Notify,
    /// Tells readers of the log that it has grown.
    pub committed: Notify,
}

pub(super) struct Core {
    pub client: Client,
    pub options: TreeOptions,
    pub is_observed: bool,
    pub origin: Origin,

    /// Every record that has been accepted, durable or not.
    pub ledger: Ledger,
    /// The weight of their changes.
    pub weight: usize,
    pub gate: Gate,
    /// What the next commit will store.
    pub group: Group,
    /// The commit that is under way.
    pub flight: Option<Flight>,
    /// The position of the last row that has been handed to storage.
    pub sealed: u64,

    /// What readers see: the durable records alone.
    pub view: View,
    pub durable: Arc<Ledger>,
    pub durable_weight: usize,
    pub share: Share,
    pub log: Log,
    /// A row of the log that cannot be read, and so is to be trimmed.
    pub condemned: u64,

    pub settings: Settings,
    pub pins: Pins,
    pub kept: BTreeMap<u64, Arc<Checkpoint>>,
    pub retired: BTreeMap<u64, Arc<Checkpoint>>,

    pub chores: Vec<(Chore, Promise<(), TreeError>)>,
    pub installing: Option<Slot>,
    /// Why the last checkpoint failed.
    pub fold_error: Option<TreeError>,
    pub committer_sleeps: bool,
    pub folder_sleeps: bool,
    pub watcher_sleeps: bool,
    /// Set once the activation takes no more writes.
    pub ended: Option<TreeError>,
    pub has_failed: bool,
    pub has_written: bool,
}

impl Engine {
    /// Reads the tree back from storage and starts its tasks.
    pub async fn start(ctx: Context<Wal>) -> Result<Arc<Self>> {
        let (trees, origins): (Trees, Origins) = (ctx.service()?, ctx.service()?);
        let shelf = Shelf { tree: ctx.key().clone(), store: ctx.client().store() };
        let options = trees.options(&shelf.tree);
        let read_head = || async { shelf.read::<Head>(&shelf.head(), "the head").await };
        let head = read_head().await?;
        let tag = head.as_ref().map(|(_, tag)| *tag);
        let loaded = Core::load(&ctx, &trees, &shelf, head).await;
        // The last activation's last commit may land while the rows are being read.
        if (tag.is_some() || loaded.is_err()) && read_head().await?.map(|(_, tag)| tag) != tag {
            return Err(TreeError::Unavailable(Fault::Aborted));
        }
        let mut core = loaded?;
        core.origin = origins.resume(&shelf.tree, &core.ledger.vector).unwrap_or(core.origin);
        let fence = Fence::new(tag, core.sealed);
        let [wake_committer, wake_folder, wake_watcher, committed] = Default::default();
        let core = Mutex::new(core);
        let engine = Arc::new(Self {
            id: ctx.random(),
            ctx,
            trees,
            origins,
            options,
            shelf,
            core,
            wake_committer,
            wake_folder,
            wake_watcher,
            committed,
        });
        engine.ctx.spawn(engine.clone().commit_forever(fence));
        engine.ctx.spawn(engine.clone().fold_forever());
        engine.ctx.spawn(engine.clone().watch_forever());
        Ok(engine)
    }

    /// Releases the lock, and wakes whichever tasks now have work.
    pub fn unlock(&self, mut core: MutexGuard<'_, Core>) {
        let commits = core.committer_sleeps && core.has_a_commit();
        let folds = core.folder_sleeps && core.has_a_chore();
        let watches = core.watcher_sleeps && core.needs_watching();
        core.committer_sleeps &= !commits;
        core.folder_sleeps &= !folds;
        core.watcher_sleeps &= !watches;
        drop(core);
        for (wanted, task) in [
            (watches, &self.wake_watcher),
            (folds, &self.wake_folder),
            (commits, &self.wake_committer),
        ] {
            if wanted {
                task.notify_one();
            }
        }
    }

    pub fn with<T>(&self, change: impl FnOnce(&mut Core) -> T) -> T {
        let mut core = self.core.lock();
        let value = change(&mut core);
        self.unlock(core);
        value
    }

    /// Changes something besides the records, and answers once that is durable.
    pub fn amend<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Core) -> Result<T>,
    ) -> Pending<T> {
        let (promise, reply) = Pending::new();
        self.with(|core| match core.ended.clone().map_or_else(|| change(core), Err) {
            Ok(value) => core.when_durable(promise, value),
            Err(error) => promise.resolve(Err(error.into())),
        });
        reply
    }
}

impl Core {
    async fn load(
        ctx: &Context<Wal>,
        trees: &Trees,
        shelf: &Shelf,
        head: Option<(Head, ETag)>,
    ) -> Result<Self> {
        let options = trees.options(&shelf.tree);
        let state = shelf.read(&shelf.key(Kind::State, &[]), "the state").await?;
        let (position, state) = match (head, state) {
            (None, None) => (0, State::default()),
            (None, Some(_)) => return Err(shelf.missing("the head")),
            (Some(_), None) => return Err(shelf.missing("the state")),
            (Some((Head { mode: found, .. }, _)), _) if found != options.mode => {
                return Err(TreeError::WrongMode { expected: options.mode, found });
            }
            (Some((head, _)), Some((state, _))) => (shelf.last_row(head.position).await?, state),
        };
        let missing = || shelf.missing(&format!("checkpoint {}", state.checkpoint));
        let checkpoint =
            shelf.checkpoint(state.checkpoint, &state.bases).await?.ok_or_else(missing)?;
        let (mut kept, mut retired) = (BTreeMap::new(), BTreeMap::new());
        for (numbers, older) in [(state.kept, &mut kept), (state.retired, &mut retired)] {
            for number in numbers {
                older.extend(
                    shelf.checkpoint(number, &state.bases).await?.map(|found| (number, found)),
                );
            }
        }
        let mut log = Log::new(
            state.start,
            &checkpoint.marks,
            state.floor,
            state.bases.clone(),
            options.wal_max_bytes,
        );
        let note = |row: LogRow, ledger: &Ledger| log.push(row.frames, row.bytes, &ledger.vector);
        let (changes, ledger) =
            shelf.replay(options.mode, &state.bases, &checkpoint, position, note).await?;
        Ok(Self {
            client: ctx.client(),
            share: Share::new(ctx.service()?, changes.weight),
            is_observed: !trees.observers().is_empty(),
            origin: Origin { site: trees.site_id(), incarnation: ctx.random() },
            options,
            weight: changes.weight,
            gate: Gate::default(),
            group: Group::default(),
            flight: None,
            sealed: position,
            durable: Arc::new(ledger.clone()),
            ledger,
            durable_weight: changes.weight,
            view: View::new(checkpoint, changes, position),
            log,
            condemned: 0,
            settings: state.settings,
            pins: Pins::restore(state.pins, state.leases),
            kept,
            retired,
            chores: Vec::new(),
            installing: None,
            fold_error: None,
            committer_sleeps: false,
            folder_sleeps: false,
            watcher_sleeps: false,
            ended: None,
            has_failed: false,
            has_written: false,
        })
    }

    /// What the state row should now hold.
    pub fn state(&mut self) -> State {
        State {
            settings: self.settings.clone(),
            start: self.log.start.clone(),
            floor: self.log.floor.clone(),
            bases: self.log.bases.clone(),
            checkpoint: self.view.checkpoint.number,
            kept: self.kept.keys().copied().collect(),
            retired: self.retired.keys().copied().collect(),
            pins: self.pins.save(),
            leases: self.pins.leases.values().cloned().collect(),
        }
    }

    /// Refuses a call that was meant for whichever tree the name stands for.
    pub fn by_name(&mut self) -> Result<&mut Self> {
        if self.settings.aliased { Err(TreeError::Aliased) } else { Ok(self) }
    }

    pub fn readable(&mut self) -> Result<&mut Self> {
        if self.by_name()?.settings.bootstrapping {
            Err(TreeError::Bootstrapping)
        } else {
            Ok(self)
        }
    }

    /// The bytes of the durable rows after the checkpoint.
    pub fn unfolded_log(&self) -> u64 {
        self.log.end.bytes - self.view.checkpoint.end.bytes
    }

    pub fn stats(&mut self) -> Stats {
        let (wal_state, checkpoint) = (self.wal_state(), &self.view.checkpoint);
        Stats {
            mode: self.options.mode,
            vector: self.durable.vector.clone(),
            floor: self.log.floor.clone(),
            origin: self.origin,
            bootstrapping: self.settings.bootstrapping,
            leaves: checkpoint.pages.len(),
            overlays: checkpoint.overlays().count(),
            rows: checkpoint.all_pages().map(|page| page.rows).sum(),
            leaf_bytes: checkpoint.all_pages().map(|page| page.bytes).sum(),
            wal_bytes: self.log.bytes(),
            wal_state,
            queued_bytes: self.queued_bytes(),
            unfolded_bytes: self.durable_weight,
            transactions: self.durable.prepared.len(),
            exports: self.pins.leases.len(),
        }
    }
}
