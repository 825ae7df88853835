//! `ferrymq store`, which checks, repairs, exports, imports and recovers a journal.

use std::env;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use ferrymq_store::JournalLocation;
use ferrymq_store::tools::{self, Directory, Totals};
use ferrymq_system::{descriptors, files};
use tempfile::NamedTempFile;

use super::Error;
use crate::config::{Config, StoreUrl};
use crate::formats::FORMATS;

const BUFFER_SIZE: usize = 256 << 10;

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(subcommand)]
    command: Command,
    /// A TOML file of settings, for its data directory or store
    #[arg(long, value_name = "FILE", env = "FERRYMQ_CONFIG", global = true)]
    config: Option<PathBuf>,
    /// The data directory [default: $FERRYMQ_DATA_DIR, or ./ferrymq-data]
    #[arg(long, value_name = "DIR", global = true)]
    data_dir: Option<PathBuf>,
    /// A postgres:// URL, in place of the data directory [default: $FERRYMQ_STORE]
    #[arg(long, value_name = "URL", global = true, conflicts_with = "data_dir")]
    store: Option<StoreUrl>,
    /// The file of users; with one, an export or a repaired journal needs users too [default:
    /// users.toml in the data directory]
    #[arg(long, value_name = "FILE", env = "FERRYMQ_USERS", global = true)]
    users: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Reads all that is confirmed, reports any damage, and changes nothing
    Check,
    /// Salvages all that is whole into a new journal, and lists what is lost
    Repair {
        /// A directory that is new or empty, or the URL of a database without a journal
        #[arg(long, value_name = "NEW")]
        into: PathBuf,
    },
    /// Writes everything to one portable file, even while the broker runs
    Export {
        /// The file, or - for standard output
        file: PathBuf,
    },
    /// Makes a stopped replica's data directory a single broker's, when its group is lost for good
    #[cfg(feature = "replication")]
    Recover,
    /// Fills a new or empty data directory or database from an export
    Import {
        /// The file, or - for standard input
        file: PathBuf,
    },
}

impl Options {
    fn load(&self) -> Result<Config, Error> {
        let mut config = Config::load(self.config.as_deref())?;
        let directory = self.data_dir.clone().or(env::var_os("FERRYMQ_DATA_DIR").map(Into::into));
        config.data_dir = directory.or(config.data_dir);
        config.users = self.users.clone().or(config.users);
        Ok(config)
    }

    /// Returns where the journal is. Either flag overrides both environment variables, so that data
    /// can be moved in an environment that sets one of them.
    fn location(&self, config: &Config) -> Result<Box<dyn JournalLocation>, Error> {
        let configured = env::var("FERRYMQ_STORE").ok().map(StoreUrl).or(config.store.clone());
        if let Some(url) = self.store.clone().or(configured.filter(|_| self.data_dir.is_none())) {
            return Ok(url.parse()?);
        }
        Ok(Box::new(Directory(config.data_dir().into())))
    }
}

pub(super) fn run(options: Options) -> Result<(), Error> {
    let config = options.load()?;
    let location = options.location(&config)?;
    // Settings that name a file of users mean that there are users, even if it has been lost.
    let has_users = config.users.is_some() || config.users_file().exists();
    // The tools keep every segment open, so the limit on open files is raised first.
    descriptors::limit();
    #[cfg(feature = "replication")]
    if let (Command::Export { .. } | Command::Repair { .. }, Some(directory)) =
        (&options.command, location.directory())
    {
        ferrymq_store_raft::require_current_copy(directory).map_err(crate::server::Error::from)?;
    }
    match options.command {
        Command::Check => {
            let report = tools::check(FORMATS, &*location)?;
            write!(io::stdout(), "{report}")?;
            if report.has_damage() {
                return Err(Error::Damaged(report.totals));
            }
            writeln!(io::stdout(), "checked {}, and found no damage", report.totals)?;
        }
        Command::Repair { into } => {
            let into = parse_location(into)?;
            let report = tools::repair(FORMATS, &*location, &*into, has_users)?;
            writeln!(io::stdout(), "{report}kept {} in {into}", report.totals)?;
        }
        // The summary goes to standard error, because standard output may carry the export.
        Command::Export { file } => eprintln!("exported {}", export(&*location, &file, has_users)?),
        #[cfg(feature = "replication")]
        Command::Recover => recover(config.data_dir())?,
        Command::Import { file } => {
            let totals = import(&file, &*location)?;
            writeln!(io::stdout(), "imported {totals} into {location}")?;
        }
    }
    Ok(())
}

#[cfg(feature = "replication")]
fn recover(directory: &Path) -> Result<(), Error> {
    let damage =
        ferrymq_store_raft::recover_survivor(directory).map_err(crate::server::Error::from)?;
    if let Some(damage) = damage {
        eprintln!(
            "warning: {damage}; the latest messages may be missing, even if `ferrymq store check` finds no damage"
        );
    }
    let next = "serve it alone, or with --replicas beside replicas whose directories are empty";
    Ok(writeln!(io::stdout(), "{} has left its group; {next}", directory.display())?)
}

/// Reads `text` as the URL of a shared store, or else as the path of a directory.
fn parse_location(text: PathBuf) -> Result<Box<dyn JournalLocation>, Error> {
    match text.to_str().filter(|text| text.contains("://")) {
        Some(url) => Ok(StoreUrl(url.into()).parse()?),
        None => Ok(Box::new(Directory(text))),
    }
}

/// Exports the journal to `path`. An existing file is replaced only once the new export is complete
/// and durable.
fn export(location: &dyn JournalLocation, path: &Path, has_users: bool) -> Result<Totals, Error> {
    let to = |output: &mut dyn Write| {
        Ok(tools::export(
            FORMATS,
            location,
            BufWriter::with_capacity(BUFFER_SIZE, output),
            has_users,
        )?)
    };
    let failed = |error| Error::File(path.into(), error);
    if path == "-" {
        return to(&mut io::stdout().lock());
    } else if path.exists() && !path.is_file() {
        // A pipe or a device cannot be replaced, so it is written directly.
        return to(&mut File::create(path).map_err(failed)?);
    }
    let target = files::target_of(path).map_err(failed)?;
    let parent = target.with_file_name("");
    let mut partial = NamedTempFile::with_prefix_in("ferrymq-partial-", &parent).map_err(failed)?;
    let totals = to(&mut partial)?;
    files::replace(&target, partial).map_err(failed)?;
    Ok(totals)
}

fn import(path: &Path, location: &dyn JournalLocation) -> Result<Totals, Error> {
    if path == "-" {
        let input = BufReader::with_capacity(BUFFER_SIZE, io::stdin().lock());
        return Ok(tools::import(FORMATS, input, None, location)?);
    }
    let file = File::open(path).map_err(|error| Error::File(path.into(), error))?;
    let size = file.metadata().ok().filter(|found| found.is_file()).map(|found| found.len());
    Ok(tools::import(FORMATS, BufReader::with_capacity(BUFFER_SIZE, file), size, location)?)
}
