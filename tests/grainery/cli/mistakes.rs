use std::{fs, net::TcpListener};

use super::support::{Site, eventually, port, sites};

#[test]
fn a_mistake_in_the_configuration_is_named_before_anything_is_written() {
    let [a, b] = sites(["a", "b"]);
    let (clean, plain_b) = (a.read("grainery.toml"), b.url().replace("https", "http"));
    let cluster = "[cluster]\npostgres = \"postgres://me:hunter2@127.0.0.1/db\"";
    let mistakes = [
        ("data_dir", "datadir", "line 3: unknown option `datadir`; did you mean `data_dir`?"),
        ("wal_max_bytes", "wal_max_byte", "did you mean `wal_max_bytes`?"),
        ("[replication]", "[replication]\nallow_plaintext = true", "above the first [section]"),
        ("[replication]", "[replication]\nmode = \"lww\"", "belong under [trees.NAME]"),
        ("[replication]", "[replication]\npeer_timeout = 30", "like \"30s\""),
        (
            "[trees.cities]",
            "[trees.cities]\nship_batch_size = 0",
            "`cities`, the option `ship_batch_size`",
        ),
        ("[trees.cities]", "[trees.sys-cities]", "cannot be replicated"),
        ("\"1GiB\"", "\"0\"", "wal_max_bytes must be above zero"),
        ("\"lww\"", "\"orset\"", "`or-set`"),
        ("site = \"a\"", "site = “a”", "curly quote"),
        ("site = \"a\"", "site =\u{a0}\"a\"", "no-break space"),
        ("site = \"a\"", "", "the option `site` is missing"),
        ("site = \"a\"", "site = \"b\"", "an id of its own"),
        ("listen = \"127.0.0.1", "listen = \"localhost", "an IP address and a port"),
        ("data_dir = \"data\"", "", "nowhere to keep data"),
        ("# [cluster]", &format!("{cluster}\nsilo_listen = \"127.0.0.1:0\""), "remove `data_dir`"),
        ("# [cluster]", cluster.trim_end_matches('"'), "line "),
        ("data_dir = \"data\"", "cluster = \"postgres://me:hunter2@127.0.0.1\"", "a [section]"),
        (&b.url(), &plain_b, "allow_plaintext"),
        ("certificate = \"site.pem\"\nkey = \"site.key\"", "", "TLS is required"),
        ("key = \"site.key\"", "", "both `certificate` and `key`"),
        ("site.key", "lost.key", "lost.key"),
        ("secrets_file = \"secrets.toml\"", "", "set GRAINERY_TOKEN"),
        ("[peers]", "[peers]\nc = \"https://127.0.0.1:1\"", "LATTICE_REPLICATION_SECRET"),
    ];
    for (from, to, cause) in mistakes {
        a.configure(from, to);
        assert!(!a.run(["serve"]).fails(&[cause]).contains("hunter2"));
        a.write("grainery.toml", &clean);
    }
    assert!(!a.path("data").exists());
}

/// A site whose configuration has these lines in its `[cluster]`, and names no database.
fn clustered(lines: &str) -> Site {
    let [site] = sites(["a"]);
    let section = format!("[cluster]\npostgres = \"\"\nsilo_listen = \"127.0.0.1:0\"\n{lines}");
    site.configure("data_dir = \"data\"\n", "");
    site.configure("# [cluster]", &section);
    site
}

#[test]
fn a_second_silo_does_not_advertise_the_address_of_the_first() {
    let a = clustered("silo_advertise = \"127.0.0.1:7501\"");
    let second = || a.run(["serve", "--silo-listen", "127.0.0.1:0"]);
    second().fails(&["needs --silo-advertise"]);
    second().arg("--silo-advertise=127.0.0.1:7511").fails(&["must start with postgres://"]);
}

#[test]
fn an_at_sign_in_a_database_urls_parameters_is_not_taken_for_the_end_of_a_user_name() {
    let a = clustered("");
    let place = format!("127.0.0.1:{}", port());
    for start in ["127.0.0.1/db", "127.0.0.1", &format!("{place}/db"), &place] {
        let url = format!("postgres://{start}?password=hunter2&application_name=me@{place}");
        let told = a.run(["serve"]).env("GRAINERY_POSTGRES", url).fails(&["%40"]);
        assert!(!told.contains("hunter2"), "{told}");
    }
}

#[test]
fn a_taken_port_and_a_data_directory_that_is_locked_or_anothers_are_named() {
    let [a, b] = sites(["a", "b"]);
    let squatter = TcpListener::bind(("127.0.0.1", a.port)).unwrap();
    a.run(["serve"]).fails(&[&a.port.to_string(), "already in use", "`listen`"]);
    drop(squatter);

    let server = a.serve();
    let beside = a.run(["serve", "--listen", &format!("127.0.0.1:{}", port())]);
    beside.fails(&[a.path("data").to_str().unwrap(), "locked"]);
    server.stop();

    fs::rename(a.path("data"), b.path("data")).unwrap();
    b.run(["serve"]).fails(&["belongs to site `a`"]);
}

#[test]
fn a_mode_that_has_changed_is_named_and_loses_nothing() {
    let [a] = sites(["a"]);
    let server = a.serve();
    a.run(["add", "tags", "post", "rust"]).ok();
    server.stop();
    a.configure("\"or-set\"", "\"lww\"");
    a.run(["serve"]).fails(&["`tags` was written in or-set mode"]);

    a.configure("[trees.tags]", "[trees.other]");
    let server = a.serve();
    let status = a.run(["status"]).ok();
    assert!(status.contains("tags (lww): unavailable") && status.contains("visits"), "{status}");
    server.stop();

    a.configure("[replication]", "[trees.tags]\nmode = \"or-set\"\n[replication]");
    let _server = a.serve();
    assert_eq!(a.run(["get", "tags", "post"]).ok(), "rust\n");
}

#[track_caller]
fn shows_in_status_and_log(a: &Site, b: &Site, cause: &str) {
    let (_at_b, at_a) = (b.serve(), a.serve());
    eventually("status named it", || a.run(["status", "cities"]).ok().contains(cause));
    assert!(a.run(["status", "cities"]).ok().contains("held up"));
    assert!(a.status("cities")["peers"][0]["problem"].as_str().unwrap().contains(cause));
    assert!(at_a.log().contains(cause));
}

#[test]
fn a_wrong_secret_is_named() {
    let [a, b] = sites(["a", "b"]);
    b.edit("secrets.toml", &b.secret("peers.a"), "another secret");
    shows_in_status_and_log(&a, &b, "refused this site's secret");
}

#[test]
fn a_duplicate_site_id_is_named() {
    let [a, b] = sites(["a", "b"]);
    b.configure("site = \"b\"", "site = \"a\"");
    b.configure("\na = ", "\nb = ");
    b.edit("secrets.toml", "peers.a", "peers.b");
    shows_in_status_and_log(&a, &b, "two sites have the id `a`");
}

#[test]
fn a_merge_mode_that_differs_is_named() {
    let [a, b] = sites(["a", "b"]);
    b.configure("\"lww\"", "\"or-set\"");
    shows_in_status_and_log(&a, &b, "lww at the sender but or-set at the receiver");
}

#[test]
fn a_tree_that_a_peer_does_not_list_is_named() {
    let [a, b] = sites(["a", "b"]);
    b.configure("[trees.cities]", "[trees.towns]");
    shows_in_status_and_log(&a, &b, "does not replicate the tree `cities`");
}

#[test]
fn a_peer_with_a_strangers_certificate_is_named() {
    let ([a, b], [stranger]) = (sites(["a", "b"]), sites(["b"]));
    for file in ["site.pem", "site.key"] {
        b.write(file, stranger.read(file));
    }
    shows_in_status_and_log(&a, &b, "invalid peer certificate");
}

#[test]
fn a_reseed_that_fails_says_why() {
    let [a, b] = sites(["a", "b"]);
    b.configure("\"lww\"", "\"or-set\"");
    let _servers = (a.serve(), b.serve());
    a.run(["reseed", "cities", "--from", "b", "--wait"]).fails(&["re-seed failed", "merge mode"]);
    assert_eq!(a.status("cities")["phase"], "Failed");
}
