//! Checks that every relative link in the manual leads to an existing file and heading.

mod source_files;

use std::fs;
use std::path::PathBuf;

/// The pages outside `docs/`.
const OTHER_PAGES: [&str; 7] = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "benches/README.md",
    "benches/results.md",
    "fuzz/README.md",
    "interop-tests/soak/README.md",
];

/// Returns the lines of `page` that are outside code blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2).flat_map(str::lines)
}

/// Returns the anchor of each heading, as GitHub spells it.
fn anchors(page: &str) -> impl Iterator<Item = String> {
    prose(page).filter(|line| line.starts_with('#')).map(|heading| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    })
}

#[test]
fn every_link_in_the_manual_resolves() {
    let mut broken = Vec::new();
    let paths = source_files::find("docs", "md").into_iter().chain(OTHER_PAGES.map(PathBuf::from));
    for path in paths {
        let page = fs::read_to_string(&path).unwrap();
        let links = prose(&page).flat_map(|line| line.split("](").skip(1));
        let links = links.map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let resolves = match anchor {
                "" => target.exists(),
                _ => fs::read_to_string(target)
                    .is_ok_and(|page| anchors(&page).any(|found| found == anchor)),
            };
            if !resolves {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "these links are broken: {broken:#?}");
}
