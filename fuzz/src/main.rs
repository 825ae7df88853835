//! The libFuzzer binary, which `fuzz/run` starts. It writes the seeds and the dictionary of the
//! target that `FUZZ_TARGET` names, and then fuzzes that target.

#![no_main]

use std::sync::LazyLock;
use std::{env, fs};

use ferrymq_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names a target")
});

libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| (TARGET.check)(input));

fn prepare() {
    let mut seeds = (TARGET.seeds)();
    if env::var("FUZZ_SCALE").is_ok_and(|scale| scale != "1") {
        seeds.extend(seeds.iter().flat_map(|seed| enlarged(seed)).collect::<Vec<_>>());
    }
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(format!("corpus/seed-{index}"), seed)
            .expect("the working directory has a writable corpus folder");
    }
    let entries = TARGET.words.split_whitespace().map(|word| {
        format!("\"{}\"\n", word.bytes().map(|byte| format!("\\x{byte:02x}")).collect::<String>())
    });
    // libFuzzer treats an empty dictionary as a missing one, so the file always has a comment.
    let dictionary: String = entries.chain(["# The end.".into()]).collect();
    fs::write("dictionary", dictionary).expect("the working directory is writable");
}

/// Returns large forms of a seed: many copies of it, and the seed with one of its bytes repeated.
/// Mutation alone seldom grows an input, because a longer one rarely reaches new code.
fn enlarged(seed: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    const SIZE: usize = 40 << 10;
    let stretched = (1..8).map(|eighth| {
        let (start, rest) = seed.split_at(seed.len() * eighth / 8);
        [start, &rest[..1].repeat(SIZE), rest].concat()
    });
    stretched.chain([seed.repeat(SIZE / seed.len() + 1)])
}
