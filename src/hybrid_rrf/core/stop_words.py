"""Words that frame a question rather than name its subject, as they look once case is folded."""

_LISTS = {
    "english": """
        a an the this that these those some any each every either neither both such i me my mine
        myself we us our ours ourselves you your yours yourself he him his himself she her hers
        herself it its itself they them their theirs themselves what which who whom whose when
        where why how whether am is are was were be been being have has had having do does did
        doing can could may might must shall should will would aren isn wasn weren don doesn didn
        hasn haven hadn couldn shouldn wouldn ll ve about above after against along among around
        as at before below between by during for from in into of off on onto out over per through
        to toward towards under until up upon via with within without and but or nor so if then
        than because although though while whereas however therefore thus not no there here also
        too very just only quite rather again ever even still yet all many much more most other
        own same please
    """,
    "russian": """
        и а но или да ли же бы не ни если чтобы то также тоже в во на с со к ко у о об от до из за
        по при для над под про без через между я ты он она оно мы вы они его ее их ему ей им себя
        свой это этот эта эти тот та те кто что чем чего кого кому кем где куда откуда когда
        почему зачем как сколько какой какая какое какие какого каком каких какую каким который
        которая которое которые быть был была было были есть будет
    """,
    "arabic": """
        في من الى على عن مع حتى بين بعد قبل عند خلال و او ثم ان لا لم لن قد اذا هو هي هم هذا هذه
        ذلك تلك الذي التي الذين كان كانت يكون تم ما ماذا متى اين كيف كم لماذا هل اي
    """,
}
STOP_WORDS = {language: frozenset(words.split()) for language, words in _LISTS.items()}
