//! The slots of one grain type on one node.

use std::{
    any::TypeId,
    borrow::Cow,
    hash::BuildHasher,
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use foldhash::fast::FixedState;
use futures::future::BoxFuture;
use hashbrown::HashTable;
use parking_lot::Mutex;

use super::{Life, Slot, control};
use crate::{
    Context, DeactivationReason, Error, Fault, Grain, GrainOptions, Key, Result, Tick, Turn,
    call::Handler,
    grain::{Hosted, Instance},
    node::Node,
};

pub(crate) const SHARDS: usize = 16;

/// A shard is not searched for unused slots until it has this many.
const MIN_PURGE_LEN: usize = 1024;

type Hook<Args> = for<'a> fn(&'a mut Instance, Args) -> BoxFuture<'a, Result<()>>;

/// A registered grain type, without its Rust type.
#[derive(Clone, Copy)]
pub(crate) struct Code {
    pub type_id: TypeId,
    pub reminders: &'static [&'static str],
    pub activate: fn(Life) -> BoxFuture<'static, Result<Instance>>,
    pub deactivate: Hook<DeactivationReason>,
    pub remind: Hook<(&'static str, Tick)>,
    handler: fn(&str) -> Option<Handler>,
}

impl Code {
    pub fn of<G: Grain>() -> Self {
        Self {
            type_id: TypeId::of::<G>(),
            reminders: G::REMINDERS,
            activate: |life| Box::pin(activate::<G>(life)),
            deactivate: |grain, reason| {
                Box::pin(
                    async move { Turn::<G>::new(grain).exclusive().on_deactivate(reason).await },
                )
            },
            remind: |grain, (method, tick)| {
                Box::pin(async move {
                    Turn::<G>::new(grain).exclusive().on_reminder(method, tick).await
                })
            },
            handler: G::handler,
        }
    }
}

async fn activate<G: Grain>(life: Life) -> Result<Instance> {
    let Some(key) = G::Key::from_text(&life.slot.key) else {
        let cause = format!("{:?} is not a key of `{}`", life.slot.key, G::NAME);
        return Err(Error::NotRun(Fault::Codec(cause)));
    };
    let slot = life.slot.clone();
    let mut grain = G::create(Context::new(life, key)).await?;
    grain.on_activate().await?;
    Ok(Arc::new(Hosted { slot, grain }))
}

pub(crate) struct Kind {
    pub name: Cow<'static, str>,
    pub node: Arc<Node>,
    pub options: GrainOptions,
    /// Missing where this node only calls the type.
    pub code: Option<Code>,
    pub lends_to_callers: bool,
    /// Calls served by slots that are gone.
    pub past_calls: AtomicU64,
    hasher: FixedState,
    shards: [Mutex<Shard>; SHARDS],
}

#[derive(Default)]
struct Shard {
    /// With each slot's hash, so that growing the table reads no slot.
    slots: HashTable<(u64, Arc<Slot>)>,
    len_after_purge: usize,
}

impl Kind {
    pub fn new(
        node: &Arc<Node>,
        name: &'static str,
        options: GrainOptions,
        code: Option<Code>,
    ) -> Self {
        Self {
            name: name.into(),
            node: node.clone(),
            lends_to_callers: options.inline && node.filters.is_empty(),
            options,
            code,
            past_calls: AtomicU64::new(0),
            hasher: FixedState::with_seed(node.id.generation),
            shards: Default::default(),
        }
    }

    pub fn handler(&self, method: &str) -> Option<Handler> {
        control::handler(method).or_else(|| (self.code?.handler)(method))
    }

    pub fn slot(self: &Arc<Self>, key: &str) -> Arc<Slot> {
        self.worker_slot(key, 0)
    }

    pub fn worker_slot(self: &Arc<Self>, key: &str, worker: u16) -> Arc<Slot> {
        let hash = self.hasher.hash_one((key, worker));
        // The table itself uses the lowest and the highest bits.
        let mut shard = self.shards[(hash >> 32) as usize % SHARDS].lock();
        let is_it = |(_, slot): &(u64, Arc<Slot>)| *slot.key == *key && slot.worker == worker;
        if let Some((_, slot)) = shard.slots.find(hash, is_it) {
            return slot.clone();
        }
        if shard.slots.len() >= MIN_PURGE_LEN.max(4 * shard.len_after_purge) {
            self.purge_shard(&mut shard);
        }
        let slot = Arc::new(Slot::new(self.clone(), key, worker, hash));
        if !self.node.has_ended() {
            shard.slots.insert_unique(hash, (hash, slot.clone()), |(hash, _)| *hash);
        }
        slot
    }

    pub fn shard(&self, index: usize) -> Vec<Arc<Slot>> {
        self.shards[index].lock().slots.iter().map(|(_, slot)| slot.clone()).collect()
    }

    pub fn slots(&self) -> impl Iterator<Item = Arc<Slot>> {
        (0..SHARDS).flat_map(|index| self.shard(index))
    }

    /// Forgets the slots that hold nothing and that nobody refers to.
    pub fn purge(&self) {
        for shard in &self.shards {
            let mut shard = shard.lock();
            self.purge_shard(&mut shard);
            let room = 2 * shard.slots.len();
            shard.slots.shrink_to(room, |(hash, _)| *hash);
        }
    }

    fn purge_shard(&self, shard: &mut Shard) {
        shard.slots.retain(|(_, slot)| {
            if Arc::strong_count(slot) > 1 {
                return true;
            }
            let state = slot.state.lock();
            let needed = state.here || !state.turns.is_cold() || state.is_directory_entry(slot);
            if !needed {
                self.past_calls.fetch_add(state.calls, Ordering::Relaxed);
            }
            needed
        });
        shard.len_after_purge = shard.slots.len();
    }

    pub fn abandon(&self) {
        for shard in &self.shards {
            let slots = mem::take(&mut shard.lock().slots);
            slots.iter().for_each(|(_, slot)| slot.abandon());
        }
    }
}
