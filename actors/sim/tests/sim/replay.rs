use std::{collections::BTreeSet, sync::Arc};

use futures::future::join_all;
use grainery::Result;
use grainery_sim::{self as sim, Seed, Sim};

use crate::fixtures::*;

#[test]
#[ignore = "run by the test below, in processes of its own"]
fn print_hashes() {
    for seed in 0..1000 {
        println!("hash {seed} {:016x}", sim::run(seed, climb_under_chaos).hash());
    }
}

#[test]
fn a_thousand_seeds_give_the_same_hashes_in_two_processes() {
    let hashes = || {
        let (passed, output) = child("replay::print_hashes", &[]);
        assert!(passed, "{output}");
        output.lines().filter_map(|line| Some(line.split_once("hash ")?.1.to_owned())).collect()
    };
    let [first, second]: [Vec<String>; 2] = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(hashes)).map(|t| t.join().unwrap())
    });
    assert_eq!(first.iter().zip(&second).find(|(a, b)| a != b), None);
    let distinct: BTreeSet<_> = first.iter().map(|line| line.split(' ').nth(1)).collect();
    assert_eq!((distinct.len(), second.len()), (1000, 1000));
}

#[test]
fn seeds_reach_every_order_of_three_racing_calls() {
    let orders = parking_lot::Mutex::new(BTreeSet::new());
    let failed = sim::search(0..100, async |sim: Sim| {
        let (cluster, _, home) = counter_at_five(&sim).await?;
        cluster.add_silo().await?;
        let add = |silo| {
            let counter = cluster.on(silo).grain::<Counter>("visits");
            async move { counter.add(1).await.unwrap() }
        };
        let callers = cluster.silos().into_iter().filter(|silo| *silo != home);
        let order = join_all(callers.map(add)).await;
        orders.lock().insert(order);
        Result::<()>::Ok(())
    });
    assert!(failed.is_none(), "{failed:?}");
    assert_eq!(orders.lock().len(), 6);
}

#[test]
fn a_run_leaves_nothing_alive_behind() {
    let token = Arc::new(());
    for seed in 0..20 {
        let run = sim::run(seed, async |sim: Sim| {
            let cluster = sim.cluster().silos(3).grain::<Counter>().service(Diary::default());
            let held = (token.clone(), sim.clone());
            let cluster = cluster.service(held).start().await?;
            let counter = cluster.grain::<Counter>("visits");
            counter.arm(SECOND, SECOND).await?;
            tokio::spawn(async move { counter.nap(10 * MINUTE).await });
            sim.chaos().run().await
        });
        assert_eq!((run.outcome, Arc::strong_count(&token)), (Ok(()), 1));
    }
}

#[test]
fn a_seed_is_read_as_people_type_it() {
    let seed = |text: &str| text.parse::<Seed>().map(|seed| seed.to_string()).ok();
    for (text, read) in [("17", "17"), (" 17 : 3, 9\n", "17:3,9"), ("17:", "17:")] {
        assert_eq!(seed(text).as_deref(), Some(read));
    }
    for bad in ["", "-1", "seventeen", "17:x", "17:3,,9", "1..9"] {
        assert_eq!(seed(bad), None);
    }
}
