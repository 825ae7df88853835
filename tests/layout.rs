//! The shape of the project, as `docs/architecture.md` gives it, and the links of its manual.

use std::fs;
use std::path::{Path, PathBuf};

/// The folders of `src/`. Each may use only those before it.
const LAYERS: [&str; 14] = [
    "system", "net", "store", "auth", "router", "spool", "config", "links", "admin", "server",
    "embed", "perf", "cli", "fuzzing",
];

fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path())
}

fn files(directory: impl AsRef<Path>, extension: &str) -> Vec<(PathBuf, String)> {
    let within = |path: PathBuf| match path.extension() {
        _ if path.is_dir() => files(path, extension),
        Some(it) if it == extension => vec![(path.clone(), fs::read_to_string(path).unwrap())],
        _ => Vec::new(),
    };
    entries(directory).flat_map(within).collect()
}

/// The names that follow `root` in paths, alone or in braces.
fn names_after<'a>(root: &'a str, code: &'a str) -> impl Iterator<Item = &'a str> {
    code.split(root).skip(1).flat_map(|rest| {
        let group = rest.strip_prefix('{').map(|group| group.split(';').next().unwrap());
        let paths = group.map_or(vec![rest], |group| group.split(',').collect());
        let is_end = |it: char| !it.is_alphanumeric() && it != '_';
        paths.into_iter().map(move |path| path.trim_start().split(is_end).next().unwrap())
    })
}

#[test]
fn imports_run_one_way() {
    for path in entries("src").filter(|it| !it.ends_with("lib.rs") && !it.ends_with("main.rs")) {
        assert!(LAYERS.iter().any(|layer| path.ends_with(layer)), "{path:?} is in no layer");
    }
    for (index, layer) in LAYERS.iter().enumerate() {
        for (path, code) in files(format!("src/{layer}"), "rs") {
            let depth = path.components().count() - 1 - usize::from(path.ends_with("mod.rs"));
            let upward = "super::".repeat(depth);
            for name in names_after("crate::", &code).chain(names_after(&upward, &code)) {
                // The crate's root exports the types of `embed`.
                let used = if name.starts_with(char::is_uppercase) { "embed" } else { name };
                assert!(!LAYERS[index + 1..].contains(&used), "{path:?} uses {name}");
            }
        }
    }
}

#[test]
fn the_router_and_the_store_name_a_protocol_in_one_file() {
    let is_test =
        |path: &Path| path.ends_with("tests.rs") || path.starts_with("src/router/simulation");
    let naming: Vec<_> = (["src/router", "src/store"].into_iter().flat_map(|it| files(it, "rs")))
        .filter(|(_, code)| code.contains("ferrymq_amqp") || code.contains("ferrymq_stomp"))
        .filter_map(|(path, _)| (!is_test(&path)).then_some(path))
        .collect();
    assert_eq!(naming, [Path::new("src/store/formats.rs")]);
}

#[test]
fn the_brokers_tasks_are_started_so_that_a_panic_is_reported() {
    let exempt = [
        // No embedded broker runs these, and the binary aborts on a panic.
        "src/cli",
        "src/perf",
        "src/fuzzing",
        "src/store/postgres",
        // These report a panic, or pass it on to a task that does.
        "src/system/tasks.rs",
        "src/admin/metrics.rs",
    ];
    for (path, code) in files("src", "rs") {
        if path.ends_with("tests.rs") || exempt.iter().any(|prefix| path.starts_with(prefix)) {
            continue;
        }
        let code = code.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for direct in ["tokio::spawn", "task::spawn", "thread::spawn", "JoinSet", "TaskTracker"] {
            assert!(!code.contains(direct), "{path:?} uses {direct} in place of system::tasks");
        }
    }
}

fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2).flat_map(str::lines)
}

fn anchors(page: &str) -> impl Iterator<Item = String> {
    prose(page).filter(|line| line.starts_with('#')).map(|heading| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), "")
    })
}

#[test]
fn every_link_in_the_manual_resolves() {
    let mut pages = files("docs", "md");
    for path in [
        "README.md",
        "CHANGELOG.md",
        "CONTRIBUTING.md",
        "benches/README.md",
        "fuzz/README.md",
        "interop-tests/soak/README.md",
    ] {
        pages.push((path.into(), fs::read_to_string(path).unwrap()));
    }
    for (path, page) in &pages {
        let links = prose(page).flat_map(|line| line.split("](").skip(1));
        for link in links.map(|it| it.split(')').next().unwrap()).filter(|it| !it.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let is_there = match anchor {
                "" => target.exists(),
                _ => fs::read_to_string(target).is_ok_and(|it| anchors(&it).any(|it| it == anchor)),
            };
            assert!(is_there, "{path:?} links to {link}");
        }
    }
}
