//! Clients on every site, which try every operation and file what they were told.

mod admin;
mod reads;
mod writes;

use std::{cell::Cell, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use grainery_sim::Dice;
use grainery_tree::{KeyRange, Tree, TreeError};
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::writes::{LONGEST_TTL, MOST_WRITES};
use crate::{
    evidence::{self, Cue, Fact, Place},
    world::{Door, World},
};

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Write,
    Batch,
    Atomic,
    Transaction,
    Clear,
    Get,
    GetMany,
    Scan,
    Backup,
    Restore,
    Checkpoint,
    Status,
    Verify,
    Repair,
    Reseed,
}

/// How often each operation is tried, before a seed leaves some out and favours others.
const WEIGHTS: [(Operation, usize); 14] = [
    (Operation::Write, 20),
    (Operation::Batch, 4),
    (Operation::Atomic, 6),
    (Operation::Transaction, 6),
    (Operation::Clear, 2),
    (Operation::Get, 8),
    (Operation::GetMany, 4),
    (Operation::Scan, 8),
    (Operation::Backup, 1),
    (Operation::Checkpoint, 3),
    (Operation::Status, 1),
    (Operation::Verify, 1),
    (Operation::Repair, 1),
    (Operation::Reseed, 1),
];

pub(crate) struct Workload<'a> {
    world: &'a World,
    menu: Vec<Operation>,
    /// Whether each tree can also be reached by an alias.
    has_aliases: bool,
    /// The share of writes that empty a cell, and of those that expire.
    erasing: f64,
    expiring: f64,
    /// Makes each value and amount differ from all others.
    serial: Cell<u32>,
}

impl<'a> Workload<'a> {
    pub async fn prepare(world: &'a World, dice: &mut Dice) -> Result<Self, TreeError> {
        let mut menu = vec![Operation::Write];
        for (operation, weight) in WEIGHTS {
            menu.extend(std::iter::repeat_n(operation, weight * dice.pick(&[0, 1, 1, 1, 3])));
        }
        // An alias goes with its disk, and its name then stands for another tree.
        let has_aliases = dice.chance(0.1) && !world.scenario.faults.loses_disks();
        for door in world.places().filter(|_| has_aliases).map(|place| world.door(place)) {
            door.alias()?.set_alias(Some(&door.plan().name)).await?;
        }
        let (erasing, expiring) = (*dice.pick(&[0.1, 0.3, 0.5]), *dice.pick(&[0.0, 0.1, 0.4]));
        // Only the restoring site's clock could tell which of a backup's rows it found expired.
        if expiring == 0.0 && dice.chance(0.4) {
            menu.extend([Operation::Restore; 2]);
        }
        let workload = Self { world, menu, has_aliases, erasing, expiring, serial: Cell::new(0) };
        if world.scenario.trees[0].is_wide() {
            workload.load(&world.door(Place { site: 0, tree: 0 }), dice).await?;
        }
        Ok(workload)
    }

    /// Runs two clients on each site.
    pub async fn run(&self, dice: &mut Dice) {
        let sites = self.world.sites().chain(self.world.sites());
        let operations = self.world.scenario.operations.div_ceil(2 * self.world.clusters.len());
        let clients = sites.map(|site| self.client(site, operations, dice.fork()));
        clients.collect::<FuturesUnordered<_>>().collect::<()>().await;
    }

    async fn client(&self, site: usize, operations: usize, mut dice: Dice) {
        let (world, span) = (self.world, self.world.scenario.span);
        let end = Instant::now() + span;
        for _ in 0..operations {
            // Operations come in bursts, and many begin just as the site does something delicate.
            let lull = span.mul_f64(dice.range(0.0..5.0) / operations as f64);
            match dice.range(0..4) {
                0 => sleep(lull).await,
                1 => _ = timeout(lull, world.platters[site].wait_for(*dice.pick(&Cue::ALL))).await,
                _ => sleep(dice.millis(0..8)).await,
            }
            if Instant::now() > end + span / 4 {
                return;
            }
            let door = self.any_door(site, &mut dice);
            self.perform(*dice.pick(&self.menu), &door, &mut dice).await;
        }
    }

    fn any_door(&self, site: usize, dice: &mut Dice) -> Door<'a> {
        let place = Place { site, tree: dice.range(0..self.world.scenario.trees.len()) };
        let silos = self.world.clusters[site].silos();
        let silo = (!silos.is_empty() && dice.chance(0.6)).then(|| *dice.pick(&silos));
        let mut door = self.world.door_from(silo, place);
        if self.has_aliases && dice.chance(0.5) {
            door.tree = door.alias().expect("the node has trees");
        }
        door
    }

    /// Tries one operation, and files what came of it.
    pub async fn perform(&self, operation: Operation, door: &Door<'_>, dice: &mut Dice) {
        let began = door.now();
        let result = match operation {
            Operation::Write => door.write(self.intent(door, dice)).await,
            Operation::Batch => door.batch(self.intents(door, dice)).await,
            Operation::Atomic => door.atomic(self.intents(door, dice)).await,
            Operation::Transaction => door.transaction(self.intents(door, dice), dice).await,
            Operation::Clear => door.clear(door.any_range(dice)).await,
            Operation::Get => door.get(dice).await,
            Operation::GetMany => door.get_many(dice).await,
            Operation::Scan => {
                let pause = *dice.pick(&[0, 0, 20, 600]);
                door.scan(door.any_range(dice), Duration::from_millis(pause)).await
            }
            Operation::Backup => door.back_up(self.next_serial()).await,
            Operation::Restore => door.roll_back(dice.millis(0..1_000)).await,
            Operation::Checkpoint => door.tree.checkpoint().await,
            Operation::Status => door.status().await.map(drop),
            Operation::Verify => door.verify(door.any_peer(dice)).await,
            Operation::Repair => door.repair(door.any_peer(dice), door.any_range(dice)).await,
            Operation::Reseed => door.reseed(door.any_peer(dice)).await,
        };
        if let Err(error) = result {
            door.file(began, Fact::Failed(error));
        }
    }

    fn next_serial(&self) -> u32 {
        self.serial.replace(self.serial.get() + 1) + 1
    }
}

impl Door<'_> {
    fn alias(&self) -> Result<Tree, TreeError> {
        Tree::open(&self.node, &format!("{}-alias", self.plan().name))
    }

    fn any_peer(&self, dice: &mut Dice) -> usize {
        let sites = self.world.clusters.len();
        (self.place.site + dice.range(1..sites)) % sites
    }

    fn any_range(&self, dice: &mut Dice) -> KeyRange {
        let [a, b] = [(); 2].map(|()| &dice.pick(&self.plan().cells).key);
        match dice.range(0..6) {
            0 => KeyRange::single(a),
            1 => KeyRange::new(a.min(b), a.max(b)),
            2 => KeyRange::starting_at(a),
            _ => KeyRange::all(),
        }
    }

    fn cells_in(&self, KeyRange { start, end }: &KeyRange) -> Vec<evidence::Cell> {
        let within = |key| key >= start && end.as_ref().is_none_or(|end| key < end);
        self.plan().cells.iter().filter(|cell| within(&cell.key)).cloned().collect()
    }
}
