//! The storage that keeps segments as table rows, with one commit for each batch.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_store::{Error, SegmentId, SegmentReader, Storage, SyncedOffset};
use tokio_postgres::Statement;
use tokio_postgres::types::Type;

use super::cleaner::SegmentCleaner;
use super::connection::Connection;
use super::{DatabaseError, schema, settings};

/// The most bytes in one row, which then fills one page of the table.
const ROW_SIZE: usize = 8000;

/// Limits one statement to about 4 MB, which bounds its memory and its duration.
const ROWS_PER_STATEMENT: usize = 512;
const BYTES_PER_STATEMENT: u64 = (ROW_SIZE * ROWS_PER_STATEMENT) as u64;

/// How much is read ahead from a snapshot, because the tools read one message at a time.
const TOOLS_READ_AHEAD: u64 = 256 << 10;

/// Inserts rows, if the epoch is still this broker's. The share lock lasts until the commit, so the
/// epoch cannot change between the check and the commit.
///
/// The transaction pins `synchronous_commit` for itself: to the server's current value if `$6`
/// allows that, and otherwise to the first of `$6`. So a reload can strengthen a commit but not
/// weaken it.
///
/// The segment's new size is recorded in another table, so that deleted rows are detected. Each
/// segment has its own row there, which bounds the dead versions that an update must pass while a
/// long transaction elsewhere keeps them from being pruned.
const INSERT: &str = "
    WITH fence AS (
        SELECT set_config('synchronous_commit', CASE
            WHEN current_setting('synchronous_commit') = ANY($6::text[])
            THEN current_setting('synchronous_commit') ELSE ($6::text[])[1] END, true)
        FROM ferrymq_store WHERE epoch = $1 FOR SHARE),
    recorded AS (
        INSERT INTO ferrymq_segments SELECT $2::bigint, $7::bigint FROM fence
        ON CONFLICT (segment) DO UPDATE SET size = excluded.size)
    INSERT INTO ferrymq_journal
    SELECT $2::bigint, unnest($3::bigint[]), unnest($4::integer[]), unnest($5::bytea[]) FROM fence";

const COMMITTED_END: &str =
    "SELECT segment, size FROM ferrymq_segments ORDER BY segment DESC LIMIT 1";

/// Makes the server process allocate and free 16 MB, after which glibc keeps twice that much memory
/// for the process. Otherwise the server returns a batch's memory to the system after each commit,
/// and faults it in again for the next.
const WARM_UP: &str = "SELECT octet_length(repeat(repeat(' ', 4000), 4000))";

const READ: &str = "
    SELECT start, size, bytes FROM ferrymq_journal WHERE segment = $1 AND start > $2 AND start < $3";

const SIZE: &str = "
    SELECT start + size FROM ferrymq_journal WHERE segment = $1 ORDER BY start DESC LIMIT 1";

/// Lists the segments by skipping through the index, because `DISTINCT` would read every row.
const SEGMENTS: &str = "
    WITH RECURSIVE found (id) AS (
        SELECT min(segment) FROM ferrymq_journal
        UNION ALL
        SELECT (SELECT min(segment) FROM ferrymq_journal WHERE segment > id) FROM found
        WHERE id IS NOT NULL)
    SELECT id FROM found WHERE id IS NOT NULL ORDER BY id";

pub(super) struct PostgresStorage {
    connection: Arc<Connection>,
    access: Access,
}

enum Access {
    Write(WriteState),
    /// A snapshot. Its data never changes, so the last read is cached: segment, offset and bytes.
    Read(RefCell<(SegmentId, u64, Bytes)>),
}

pub(super) struct WriteState {
    insert: Statement,
    epoch: i64,
    /// The values of `synchronous_commit` that a commit may use, the weakest first.
    commit_levels: &'static [&'static str],
    cleaner: SegmentCleaner,
    /// The connection on which messages are read back, so that no commit waits behind a read.
    for_reads: Arc<Connection>,
    /// The segment that was created last, and its size.
    end: (SegmentId, u64),
}

impl WriteState {
    pub(super) fn new(
        connection: &Connection,
        epoch: i64,
        cleaner: SegmentCleaner,
        for_reads: Arc<Connection>,
    ) -> Result<Self, Error> {
        connection.execute(WARM_UP)?;
        let insert = connection.waiter.wait(connection.client.prepare(INSERT))?;
        let commit_levels = settings::allowed_commit_levels(connection)?;
        Ok(Self { insert, epoch, commit_levels, cleaner, for_reads, end: (0, 0) })
    }

    /// Inserts rows at the end of the active segment. Trailing zeros, which are most of a small
    /// batch, are not stored.
    fn insert(&mut self, connection: &Connection, rows: &[&[u8]]) -> Result<(), Error> {
        let (segment, end) = &mut self.end;
        let (mut starts, mut sizes, mut bytes) = (Vec::new(), Vec::new(), Vec::new());
        for row in rows {
            starts.push(end.cast_signed());
            sizes.push(row.len() as i32);
            bytes.push(&row[..row.iter().rposition(|byte| *byte != 0).map_or(0, |at| at + 1)]);
            *end += row.len() as u64;
        }
        let (segment, end) = (i64::from(*segment), end.cast_signed());
        let inserted = connection.waiter.wait(connection.client.execute(
            &self.insert,
            &[&self.epoch, &segment, &starts, &sizes, &bytes, &self.commit_levels, &end],
        ))?;
        if inserted == rows.len() as u64 {
            Ok(())
        } else {
            Err(connection.error(DatabaseError::Fenced))
        }
    }
}

impl PostgresStorage {
    pub(super) fn writable(connection: Arc<Connection>, write_state: WriteState) -> Self {
        Self { connection, access: Access::Write(write_state) }
    }

    pub(super) fn read_only(connection: Arc<Connection>) -> Self {
        Self { connection, access: Access::Read(RefCell::default()) }
    }

    fn write_state(&mut self) -> (&Connection, &mut WriteState) {
        match &mut self.access {
            Access::Write(write_state) => (&self.connection, write_state),
            Access::Read(_) => unreachable!("a read-only snapshot is never given to a writer"),
        }
    }
}

/// Reads a range from the database. A missing row reads as zeros, which then fail their
/// checksum.
fn fetch(
    connection: &Connection,
    segment: SegmentId,
    mut range: Range<u64>,
) -> Result<Bytes, Error> {
    if range.end - range.start > BYTES_PER_STATEMENT {
        range.end = range.end.min(size(connection, segment)?);
    }
    let (segment, mut bytes) = (i64::from(segment), Vec::new());
    for from in range.clone().step_by(BYTES_PER_STATEMENT as usize) {
        let after = from.cast_signed() - ROW_SIZE as i64;
        let before = range.end.min(from + BYTES_PER_STATEMENT).cast_signed();
        let bounds = [&segment, &after, &before].map(|bound| (bound as _, Type::INT8));
        for row in connection.query(READ, &bounds)? {
            let (start, size) = (row.get::<_, i64>(0), row.get::<_, i32>(1));
            copy_row(&mut bytes, &range, start.cast_unsigned(), size as usize, row.get(2));
        }
    }
    Ok(bytes.into())
}

fn size(connection: &Connection, segment: SegmentId) -> Result<u64, Error> {
    let rows = connection.query(SIZE, &[(&i64::from(segment), Type::INT8)])?;
    Ok(rows.first().map_or(0, |row| row.get::<_, i64>(0).cast_unsigned()))
}

/// Copies the part of a row that is within `range` into `bytes`, the buffer for that range.
fn copy_row(bytes: &mut Vec<u8>, range: &Range<u64>, start: u64, size: usize, row: &[u8]) {
    let index = |offset: u64| (offset.clamp(range.start, range.end) - range.start) as usize;
    let end = |length: usize| index(start.saturating_add(length as u64));
    bytes.resize(bytes.len().max(end(size.max(row.len()))), 0);
    let target = &mut bytes[index(start)..end(row.len())];
    let skipped = row.len().min(range.start.saturating_sub(start) as usize);
    target.copy_from_slice(&row[skipped..][..target.len()]);
}

impl Storage for PostgresStorage {
    fn segments(&self) -> Result<Vec<SegmentId>, Error> {
        let rows = self.connection.query(SEGMENTS, &[])?;
        Ok(rows.iter().map(|row| row.get::<_, i64>(0) as SegmentId).collect())
    }

    fn synced_offset(&self) -> Result<Option<SyncedOffset>, Error> {
        // The tools read older tables without migrating them.
        if schema::version(&self.connection)? < Some(schema::WITH_SEGMENT_SIZES) {
            return Ok(None);
        }
        Ok(self.connection.query(COMMITTED_END, &[])?.first().map(|row| SyncedOffset {
            segment: row.get::<_, i64>(0) as SegmentId,
            end: row.get::<_, i64>(1).cast_unsigned(),
        }))
    }

    fn create(&mut self, segment: SegmentId, pieces: &[&[u8]]) -> Result<(), Error> {
        self.write_state().1.end = (segment, 0);
        self.append(pieces)
    }

    fn append(&mut self, pieces: &[&[u8]]) -> Result<(), Error> {
        let (connection, write_state) = self.write_state();
        let rows: Vec<_> = pieces.iter().flat_map(|piece| piece.chunks(ROW_SIZE)).collect();
        let mut insert = || {
            rows.chunks(ROWS_PER_STATEMENT)
                .try_for_each(|rows| write_state.insert(connection, rows))
        };
        if rows.len() <= ROWS_PER_STATEMENT { insert() } else { connection.atomically(insert) }
    }

    fn read(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error> {
        let length = range.end - range.start;
        let Access::Read(cache) = &self.access else {
            return fetch(&self.connection, segment, range);
        };
        if length >= TOOLS_READ_AHEAD {
            return fetch(&self.connection, segment, range);
        }
        let (id, start, bytes) = &mut *cache.borrow_mut();
        if *id != segment || range.start < *start || range.end > *start + bytes.len() as u64 {
            *bytes = fetch(&self.connection, segment, range.start..range.start + TOOLS_READ_AHEAD)?;
            (*id, *start) = (segment, range.start);
        }
        let from = (range.start - *start) as usize;
        Ok(bytes.slice(from..bytes.len().min(from + length as usize)))
    }

    fn size(&self, segment: SegmentId) -> Result<u64, Error> {
        size(&self.connection, segment)
    }

    fn remove(&mut self, segment: SegmentId) -> Result<(), Error> {
        self.write_state().1.cleaner.remove(segment);
        Ok(())
    }

    fn reader(&self) -> Result<SegmentReader, Error> {
        let connection = Arc::clone(match &self.access {
            Access::Write(write_state) => &write_state.for_reads,
            Access::Read(_) => &self.connection,
        });
        Ok(Box::new(move |segment, range| fetch(&connection, segment, range)))
    }

    fn can_tear(&self) -> bool {
        false
    }

    fn set_aside(&mut self, segment: SegmentId, offset: u64, _: &[u8]) -> Result<String, Error> {
        Err(self.damage(segment, offset, "a committed batch is not whole"))
    }

    fn describe(&self, segment: SegmentId) -> String {
        format!("segment {segment} in {}", self.connection.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_is_put_together_from_rows_without_their_last_zeros() {
        let whole = [1, 2, 0, 0, 0, 0, 0, 3, 0, 4, 5, 0];
        let rows: [(u64, usize, &[u8]); 4] =
            [(7, 3, &[3, 0, 4]), (0, 4, &[1, 2]), (10, 2, &[5]), (4, 3, &[])];
        for start in 0..15 {
            for end in start..15 {
                let mut bytes = Vec::new();
                for (at, size, row) in rows {
                    copy_row(&mut bytes, &(start as u64..end as u64), at, size, row);
                }
                assert_eq!(bytes, whole[start.min(12)..end.min(12)], "{start}..{end}");
            }
        }
    }
}
