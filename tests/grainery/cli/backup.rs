use std::fs;

use super::support::{eventually, records, sites};

#[test]
fn a_restore_replaces_the_tree_at_every_site() {
    let [a, b] = sites(["a", "b"]);
    let _servers = (a.serve(), b.serve());
    a.run(["import", "cities", "-"]).input(records(2000)).ok();
    a.run(["backup", "cities"]).arg(a.path("saved")).ok();
    a.run(["put", "cities", "later", "v"]).ok();
    a.run(["del", "cities", "città/0000003"]).ok();
    a.settle("cities");

    a.run(["restore", "cities"]).arg(a.path("saved")).ok();
    assert_eq!(a.run(["scan", "cities"]).ok(), records(2000));
    eventually("b followed", || b.run(["scan", "cities"]).finish().out == records(2000));

    for (pipe, copy) in [("-", "copy"), ("/dev/stdout", "another")] {
        let piped = a.run(["backup", "cities", pipe]).exits(0).bytes;
        b.run(["restore", copy, "-"]).input(piped).ok();
        assert_eq!(b.run(["scan", copy]).ok(), records(2000));
    }
}

#[test]
fn a_bad_backup_or_a_failed_one_changes_nothing() {
    let [a] = sites(["a"]);
    let _server = a.serve();
    a.run(["import", "cities", "-"]).input(records(500)).ok();
    a.run(["backup", "cities"]).arg(a.path("saved")).ok();
    let whole = fs::read(a.path("saved")).unwrap();
    a.run(["put", "cities", "later", "v"]).ok();

    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    let restore = |tree| a.run(["restore", tree, "-"]);
    restore("cities").input(flipped).fails(&["damaged"]);
    restore("cities").input(&whole[..whole.len() - 1]).fails(&["incomplete"]);
    restore("cities").input(records(50_000)).fails(&["Grainery backup"]);
    restore("visits").input(&whole).fails(&["lww", "pn-counter"]);
    assert_eq!(a.run(["get", "cities", "later"]).ok(), "v");

    a.run(["backup", "citys"]).arg(a.path("saved")).fails(&["no tree `citys`"]);
    assert_eq!(fs::read(a.path("saved")).unwrap(), whole);
}
