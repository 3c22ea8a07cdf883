//! A site of several processes.

use std::{sync::atomic::AtomicBool, thread};

use super::{
    crashes::{Until, seeded_rows, write_until},
    support::{Server, Site, eventually, port, records, sites},
};
use crate::providers::support::database::{Database, PASSWORD};

fn move_to(site: &Site, database: &Database) {
    site.configure("data_dir = \"data\"\n", "");
    let section =
        format!("[cluster]\npostgres = \"{}\"\nsilo_listen = \"127.0.0.1:0\"", database.url());
    site.configure("# [cluster]", &section);
}

/// One more silo from the site's one configuration, and a way to reach just that silo.
fn another_silo(site: &Site) -> (Site, Server) {
    let silo = site.at_port(port());
    let listen = format!("127.0.0.1:{}", silo.port);
    let serve = site.run(["serve", "--listen", &listen, "--metrics-listen", "127.0.0.1:0"]);
    (silo, Server::start(serve))
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_tree_moves_from_sled_to_a_cluster_where_any_silo_answers() {
    let (database, [a]) = (Database::start(), sites(["a"]));
    let on_sled = a.serve();
    a.run(["import", "cities", "-"]).input(records(5000)).ok();
    a.run(["backup", "cities"]).arg(a.path("saved")).ok();
    on_sled.stop();

    move_to(&a, &database);
    let (first, (second, _at_second), (third, _at_third)) =
        (a.serve(), another_silo(&a), another_silo(&a));
    eventually("all had joined", || a.run(["status"]).ok().contains("on 3 silos"));
    second.run(["restore", "cities"]).arg(a.path("saved")).ok();
    for (count, silo) in (1..).zip([&a, &second, &third]) {
        assert_eq!(silo.run(["scan", "cities"]).ok(), records(5000));
        assert_eq!(silo.run(["incr", "visits", "home"]).ok(), format!("{count}\n"));
    }

    database.crash();
    assert!(a.monitor("/healthz").starts_with("HTTP/1.0 503"));
    database.resume();
    eventually("it was healthy again", || a.monitor("/healthz").starts_with("HTTP/1.0 200"));
    assert!(!first.stop().contains(PASSWORD));
    assert_eq!(third.run(["get", "visits", "home"]).ok(), "3\n");

    a.configure(PASSWORD, "not-the-password");
    assert!(!a.run(["serve"]).fails(&["database", "password"]).contains("not-the-password"));
    Server::start(a.run(["serve"]).env("GRAINERY_POSTGRES", database.url()));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_bootstrap_outlives_every_process_that_began_it() {
    let (database, [a, b]) = (Database::start(), sites(["a", "b"]));
    move_to(&b, &database);
    b.tune("bootstrap_bytes_per_second = \"200KB\"");
    let _at_a = a.serve();
    a.run(["import", "cities", "-"]).input(records(12_000)).ok();
    let first = b.serve();
    eventually("the drain began", || seeded_rows(&b) > 0);

    let (done, (second, _at_second)) = (&AtomicBool::new(false), another_silo(&b));
    let acknowledged = thread::scope(|scope| {
        let (writer, until) = (scope.spawn(|| write_until(done, &a)), Until(done));
        assert_eq!(b.status("cities")["phase"], "ApplyingSnapshot");
        drop(first);
        second.run(["reseed", "cities", "--from", "a", "--wait"]).ok();
        drop(until);
        writer.join().unwrap()
    });
    assert!(!second.status("cities")["cause"].as_str().unwrap().contains("operator"));

    // Site a knows only the first silo's address.
    let _first = b.serve();
    a.settle("cities");
    let scanned = second.run(["scan", "cities"]).ok();
    assert!(scanned == a.run(["scan", "cities"]).ok() && scanned.starts_with(&records(12_000)));
    assert!(!acknowledged.is_empty() && acknowledged.iter().all(|line| scanned.contains(line)));
}
