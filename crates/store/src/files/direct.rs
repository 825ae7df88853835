//! Direct I/O: reads and writes that bypass the page cache.
//!
//! Most messages are never read back, and the rest are read only once. Caching them would cost a
//! fresh page for every 4 KiB, evict what other programs need, and make a sync wait behind
//! gigabytes of scratch data. If a file system has no direct I/O, or needs a larger alignment than
//! the journal's block size, the same calls use the page cache.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use ferrymq_system::allocator;
use memmap2::MmapMut;

use crate::segment::BLOCK;

const CHUNK: usize = 1 << 20;

/// A smaller read uses the page cache, because messages of other queues may share its pages.
const DIRECT_FROM: u64 = 256 << 10;

/// A read of at least this size gets its own memory mapping.
const MAPPED_FROM: usize = 40 << 20;

thread_local! {
    static ALIGNED: RefCell<Option<MmapMut>> = const { RefCell::new(None) };
}

/// Turns on direct I/O, if the file system can do it in units of [`BLOCK`]. After this, offsets and
/// sizes in the file must be whole blocks.
///
/// A file system that states no alignment, as none does before Linux 6.1, is taken to accept blocks.
#[cfg(target_os = "linux")]
pub(super) fn bypass_cache(file: &File) {
    use rustix::fs::{AtFlags, OFlags, StatxFlags, fcntl_setfl, statx};

    let stated = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)
        .ok()
        .filter(|status| status.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    // An alignment of zero means that the file has no direct I/O, and divides no block.
    let fits = |alignment: u32| BLOCK.is_multiple_of(alignment as usize);
    if stated
        .is_none_or(|status| fits(status.stx_dio_offset_align) && fits(status.stx_dio_mem_align))
    {
        let _ = fcntl_setfl(file, OFlags::DIRECT);
    }
}

/// Direct I/O is used only on Linux.
#[cfg(not(target_os = "linux"))]
pub(super) fn bypass_cache(_: &File) {}

/// Writes `pieces` consecutively from `offset`, and returns the offset at which they end.
pub(super) fn write(file: &File, pieces: &[&[u8]], mut offset: u64) -> io::Result<u64> {
    // mimalloc aligns most large buffers, and an aligned buffer can be written without a copy.
    if let [whole] = pieces
        && whole.as_ptr().addr().is_multiple_of(BLOCK)
    {
        return file.write_all_at(whole, offset).map(|()| offset + whole.len() as u64);
    }
    with_aligned_chunk(|chunk| {
        let mut filled = 0;
        let mut flush =
            |bytes: &[u8]| file.write_all_at(bytes, offset).map(|()| offset += bytes.len() as u64);
        for mut piece in pieces.iter().copied() {
            while !piece.is_empty() {
                filled += io::Read::read(&mut piece, &mut chunk[filled..])?;
                if filled == CHUNK {
                    flush(&chunk[..std::mem::take(&mut filled)])?;
                }
            }
        }
        flush(&chunk[..filled])
    })?;
    Ok(offset)
}

/// Reads as much of `range` as the file contains.
pub(super) fn read(file: &File, range: Range<u64>) -> io::Result<Bytes> {
    let range = range.start..range.end.min(file.metadata()?.len()).max(range.start);
    let length = (range.end - range.start) as usize;
    if range.end - range.start < DIRECT_FROM {
        let mut bytes = vec![0; length];
        return file.read_exact_at(&mut bytes, range.start).map(|()| bytes.into());
    }
    bypass_cache(file);
    if length >= MAPPED_FROM {
        let mut map = allocator::map(length)?;
        copy(file, range, &mut &mut map[..])?;
        return Ok(Bytes::from_owner(map));
    }
    let mut bytes = Vec::with_capacity(length);
    copy(file, range, &mut bytes)?;
    Ok(bytes.into())
}

fn copy(file: &File, mut range: Range<u64>, into: &mut impl io::Write) -> io::Result<()> {
    with_aligned_chunk(|chunk| {
        while !range.is_empty() {
            let skipped = range.start as usize % BLOCK;
            let wanted = CHUNK.min(skipped + (range.end - range.start) as usize);
            let blocks = &mut chunk[..wanted.next_multiple_of(BLOCK)];
            let count = file.read_at(blocks, range.start - skipped as u64)?.min(wanted);
            let bytes = chunk.get(skipped..count).filter(|bytes| !bytes.is_empty());
            let bytes = bytes.ok_or(io::ErrorKind::UnexpectedEof)?;
            into.write_all(bytes)?;
            range.start += bytes.len() as u64;
        }
        Ok(())
    })
}

fn with_aligned_chunk(work: impl FnOnce(&mut [u8]) -> io::Result<()>) -> io::Result<()> {
    ALIGNED.with_borrow_mut(|chunk| match chunk {
        Some(chunk) => work(chunk),
        None => work(chunk.insert(MmapMut::map_anon(CHUNK)?)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aligned_and_unaligned_buffers_are_written_alike() {
        const SIZE: usize = CHUNK + BLOCK;
        let mut memory = MmapMut::map_anon(SIZE + 1).unwrap();
        fastrand::Rng::with_seed(1).fill(&mut memory);
        for bytes in [&memory[..SIZE], &memory[1..]] {
            let file = tempfile::NamedTempFile::new().unwrap();
            bypass_cache(file.as_file());
            let end = write(file.as_file(), &[bytes], BLOCK as u64).unwrap();
            assert_eq!(end, (BLOCK + SIZE) as u64);
            assert!(std::fs::read(file.path()).unwrap()[BLOCK..] == *bytes);
        }
    }
}
