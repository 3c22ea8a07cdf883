//! `kill -9` during a bootstrap, while clients write.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use super::support::{Site, eventually, records, sites};

const RECORDS: usize = 12_000;

/// Raises the flag even if the test fails, so that the writers end.
pub struct Until<'a>(pub &'a AtomicBool);

impl Drop for Until<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Puts new keys, and gives the line that a scan must print for each that was acknowledged.
pub fn write_until(done: &AtomicBool, site: &Site) -> Vec<String> {
    let keys = (0..).map(|n| format!("written/{}/{n}", site.port));
    keys.take_while(|_| !done.load(Ordering::Relaxed))
        .filter(|key| site.run(["put", "cities", key, "v"]).finish().code == Some(0))
        .map(|key| format!("{{\"key\": \"{key}\", \"value\": \"v\"}}\n"))
        .collect()
}

pub fn seeded_rows(site: &Site) -> u64 {
    site.status("cities")["seeded_rows"].as_u64().unwrap()
}

fn kill_during_a_bootstrap(victim: usize) {
    let both = sites(["a", "b"]);
    let [a, b] = &both;
    b.tune("bootstrap_bytes_per_second = \"500KB\"");
    let mut servers = vec![a.serve()];
    a.run(["import", "cities", "-"]).input(records(RECORDS)).ok();
    servers.push(b.serve());
    eventually("the drain began", || seeded_rows(b) > 0);

    let done = &AtomicBool::new(false);
    let acknowledged = thread::scope(|scope| {
        let writers = both.each_ref().map(|site| scope.spawn(move || write_until(done, site)));
        let until = Until(done);
        let before = seeded_rows(b);
        eventually("the drain went on", || seeded_rows(b) > before);
        assert_eq!(b.status("cities")["phase"], "ApplyingSnapshot");
        drop(servers.remove(victim));
        servers.push(both[victim].serve());
        eventually("b went live", || b.status("cities")["phase"] == "LiveIncremental");
        drop(until);
        writers.map(|writer| writer.join().unwrap())
    });

    both.iter().for_each(|site| site.settle("cities"));
    let scanned = b.run(["scan", "cities"]).ok();
    assert!(scanned == a.run(["scan", "cities"]).ok() && scanned.starts_with(&records(RECORDS)));
    assert!(acknowledged.iter().all(|lines| !lines.is_empty()));
    let written = &scanned[records(RECORDS).len()..];
    for line in acknowledged.concat() {
        assert!(written.contains(&line), "lost: {line}");
    }
}

#[test]
fn killing_the_source_loses_no_acknowledged_write() {
    kill_during_a_bootstrap(0);
}

#[test]
fn killing_the_receiver_loses_no_acknowledged_write() {
    kill_during_a_bootstrap(1);
}
