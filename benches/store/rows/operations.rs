//! What an operator does to a full tree.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
};

use super::ROUNDS;
use crate::{
    data::{Data, keys},
    load::{Load, Numbers},
    report::{Sample, prepared_row, row},
    systems::{
        Replica, Server,
        System::{self, CommandLine, Grpc, Postgres, Valkey},
        process::{directory, run as output},
        served::{RECORDS, Served},
    },
};

const DATA: Data = Data::USUAL;
const COMMANDS: u64 = 50;

pub async fn run() {
    row("restart after a kill", ROUNDS, &[Grpc, Valkey, Postgres], restart).await;
    prepared_row("re-seed a full tree under writes", ROUNDS, &[Grpc], two_sites, reseed).await;

    let cli = &[CommandLine];
    row("command line: import", ROUNDS, cli, import).await;
    row("command line: put", ROUNDS, cli, put).await;
    prepared_row("command line: scan", ROUNDS, cli, full_site, async |site| {
        let file = directory();
        let path = file.path().join("records.jsonl");
        let mut scan = site.command(&format!("scan {RECORDS}"));
        scan.stdout(File::create(&path).unwrap());
        let sample = Sample::of(keys(), async { drop(output(&mut scan)) }).await;
        assert_eq!(fs::read_to_string(path).unwrap().lines().count() as u64, keys());
        sample
    })
    .await;
    prepared_row("command line: verify", ROUNDS, cli, two_sites, async |(_, b)| {
        timed(b, &format!("verify {RECORDS} --with a")).await
    })
    .await;
    prepared_row("command line: backup", ROUNDS, cli, full_site, async |site| {
        let file = directory();
        let path = file.path().join("backup");
        let sample = timed(site, &format!("backup {RECORDS} {}", path.display())).await;
        restore(&path).await;
        sample
    })
    .await;
    let backed_up = async |system| {
        let file = directory();
        let backup = format!("backup {RECORDS} {}/backup", file.path().display());
        timed(&full_site(system).await, &backup).await;
        file
    };
    prepared_row("command line: restore", ROUNDS, cli, backed_up, async |file| {
        restore(&file.path().join("backup")).await
    })
    .await;
}

async fn timed(site: &Served, arguments: &str) -> Sample {
    Sample::of(keys(), async { drop(output(&mut site.command(arguments))) }).await
}

async fn full_site(system: System) -> Served {
    let site = Served::start(system, false).await;
    DATA.load(&*site.connect().await, keys()).await;
    site
}

async fn two_sites(system: System) -> (Served, Served) {
    let a = Served::start(system, true).await;
    DATA.load(&*a.connect().await, keys()).await;
    let mut b = Served::second(a.network());
    b.seed().await;
    (a, b)
}

/// Until the first read is answered.
async fn restart(system: System) -> Sample {
    let mut server = system.alone().await;
    DATA.load(&*server.connect().await, keys()).await;
    let restarting = async {
        server.restart().await;
        assert!(server.connect().await.get(&DATA.key(0)).await.is_some());
    };
    let sample = Sample::of(keys(), restarting).await;
    DATA.check(&*server.connect().await, keys()).await;
    sample
}

/// The longest write at the site that is re-seeded is the handoff's pause.
async fn reseed((_, b): &mut (Served, Served)) -> Sample {
    let (store, tree) = (b.connect().await, b.connection().await.tree(RECORDS));
    let numbers = Numbers::from(store.count().await);
    let writing = Load::of_puts(&vec![store.clone(); 8], &numbers, Some(5000.0), DATA);
    let reseeding = async { assert!(tree.reseed("a", true, true).await.unwrap().triggered) };
    let sample = Sample::of(keys(), reseeding).await;
    let writes = writing.stop().await;
    DATA.check(&*store, numbers.taken()).await;
    sample.with("ms p99 write", writes.p99).with("ms longest write", writes.longest)
}

async fn import(system: System) -> Sample {
    let (site, file) = (Served::start(system, false).await, directory());
    let path = file.path().join("records.jsonl");
    let key = |n| String::from_utf8(DATA.key(n)).unwrap();
    let text = |n| String::from_iter(DATA.value(n).iter().map(|byte| char::from(b'a' + byte % 26)));
    let mut lines = BufWriter::new(File::create(&path).unwrap());
    for n in 0..keys() {
        writeln!(lines, r#"{{"key": "{}", "value": "{}"}}"#, key(n), text(n)).unwrap();
    }
    lines.into_inner().unwrap().sync_all().unwrap();
    let sample = timed(&site, &format!("import {RECORDS} {}", path.display())).await;
    let store = site.connect().await;
    assert_eq!(
        (store.count().await, store.get(&DATA.key(0)).await),
        (keys(), Some(text(0).into()))
    );
    sample
}

async fn put(system: System) -> Sample {
    let site = Served::start(system, false).await;
    let put = |n| drop(output(&mut site.command(&format!("put {RECORDS} key-{n} value"))));
    let sample = Sample::of(COMMANDS, async { (0..COMMANDS).for_each(put) }).await;
    assert_eq!(site.connect().await.count().await, COMMANDS);
    sample
}

async fn restore(backup: &Path) -> Sample {
    let site = Served::start(CommandLine, false).await;
    let sample = timed(&site, &format!("restore {RECORDS} {}", backup.display())).await;
    DATA.check(&*site.connect().await, keys()).await;
    sample
}
