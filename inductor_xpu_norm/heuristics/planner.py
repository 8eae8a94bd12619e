from .plans import *
WIDE_SHORTLIST=8
def p2(n): return 1<<(n-1).bit_length()
def candidates(profile, problem): pass
FORCE={}
def plan(profile, problem, shortlist=1):
    import dataclasses
    N=problem.width; sums=problem.column_sums
    t=p2(N); T=1
    if N%3==0 and p2(N//3)==N//3: t,T=N//3,3
    walk=Walk.RESIDENT
    if N>16384 or problem.dynamic_width: walk,t,T=Walk.LOOPED,2048,-(-N//2048)
    R=max(1,1024//t)
    p=Plan(walk,t,T,(LaunchConfig(R,4),),min(4,-(-problem.rows//R)) if sums or problem.segments>1 else None,32,sum_stages=2 if sums else 0,sum_tile=SumTile(32,16,4) if sums else None,hoist=bool(sums), strided=problem.transposed_bytes>0)
    if FORCE: p=FORCE['f'](p,problem)
    return p
